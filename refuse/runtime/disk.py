"""The disk cache. It is disposable: whatever is missing, stale or damaged is simply made again.

An entry is a file named by the hash of its key, holding a checksum and then the bytes.
"""

import contextlib
import hashlib
import os
import re
import tempfile
from functools import cache
from pathlib import Path

MAX_BYTES = 256 << 20
_ENTRY = re.compile(r"[0-9a-f]{64}\.refuse|tmp\w+\.refuse-part")
_written = 0  # bytes, since the folder's size was last checked


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _source_version() -> str:
    """Any edit of the package counts as a new version, so a checkout never sees stale kernels."""
    files = sorted(x for x in Path(__file__).parents[1].rglob("*") if x.suffix in (".py", ".wgsl"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def folder() -> Path:
    if chosen := os.environ.get("REFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "refuse")


def _path(key: str) -> Path:
    return folder() / f"{digest(_source_version() + key)}.refuse"


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def read(key: str) -> bytes | None:
    path = _path(key)
    try:
        with path.open("rb") as file:
            status, content = os.fstat(file.fileno()), file.read(MAX_BYTES)
    except OSError:
        return None
    # An entry is code that we will run, so nobody else may have been able to write it.
    foreign = hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022)
    if foreign or content[:32] != _checksum(path, content[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used entries go first
    return content[32:]


def write(key: str, data: bytes) -> None:
    """Others see all of an entry or none. A full or read-only disk just leaves it out."""
    global _written
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, part = tempfile.mkstemp(".refuse-part", dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(path, data) + data)
            os.replace(part, path)
        finally:
            Path(part).unlink(missing_ok=True)
        is_first_write = _written == 0
        if is_first_write or _written >= MAX_BYTES // 16:
            _written = 0
            _trim(path.parent)
        _written += len(data)


def _trim(where: Path) -> None:
    entries = []
    for entry in os.scandir(where):
        with contextlib.suppress(OSError):  # another process may be trimming too
            if _ENTRY.fullmatch(entry.name):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total <= MAX_BYTES * 7 // 8:
            break
        Path(path).unlink(missing_ok=True)
        total -= size
