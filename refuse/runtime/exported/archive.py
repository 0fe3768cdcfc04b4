"""The zip of an exported function: writing it whole, and refusing one that is not sound."""

import io
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refuse.dtypes import BF16, U16, DType
from refuse.errors import FileError, RefuseError

VERSION = 1
MANIFEST = "manifest.json"
MAX_UNPACKED_BYTES = 512 << 20  # of all that is compressed, which constants are not
MAX_MEMBERS = 1 << 16

# What reading malformed bytes or records raises, from `zipfile`, `json` or our own indexing.
_BAD_BYTES = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_BAD_RECORDS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


@contextmanager
def writing(path: Path) -> Iterator[dict[str, bytes]]:
    """Members to fill in. The file appears whole when the block ends, or else not at all."""
    members: dict[str, bytes] = {}
    with _explained(f"cannot write {path}"):
        if path.exists() and not path.is_file():  # a rename would destroy a device or a pipe
            raise FileError(f"cannot write {path}: it exists, and is not a regular file")
        target = path.resolve()
        part = target.parent / f".{secrets.token_hex(8)}.refuse-part"
        file = part.open("xb")
    try:
        with file:
            yield members
            _check_size(path, [len(x) for name, x in members.items() if _is_packed(name)])
            with _explained(f"cannot write {path}"):
                with zipfile.ZipFile(file, "w") as archive:
                    for name, data in members.items():
                        method = zipfile.ZIP_DEFLATED if _is_packed(name) else zipfile.ZIP_STORED
                        archive.writestr(zipfile.ZipInfo(name), data, method)  # with no date
                file.flush()
                os.fsync(file.fileno())
        with _explained(f"cannot write {path}"):
            part.replace(target)
    finally:
        part.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and all members. Their checksums are tested here, before any is used."""
    with _explained(f"cannot read {path}"), path.open("rb") as file, trusting(path):
        archive, size = zipfile.ZipFile(file), os.fstat(file.fileno()).st_size
        entries = archive.infolist()
        stored = {x for x in entries if x.compress_type == zipfile.ZIP_STORED}
        if sum(x.file_size for x in stored) > size:
            raise ValueError("its members are larger than itself")
        _check_size(path, [0 if x in stored else x.file_size for x in entries])
        if MANIFEST not in archive.namelist():
            raise FileError(f"{path} is a zip, but no exported function: it has no {MANIFEST}")
        manifest = json.loads(archive.read(MANIFEST))
        if manifest["format"] != "refuse" or manifest["version"] < 1:
            raise FileError(f"{path} is a zip, but no exported function")
        if manifest["version"] > VERSION:
            raise FileError(
                f"{path} has format version {manifest['version']}, and this release of refuse "
                f"reads versions up to {VERSION}",
                hint="update refuse",
            )
        return manifest, {x.filename: archive.read(x) for x in entries}


@contextmanager
def trusting(path: Path) -> Iterator[None]:
    """This block takes a file to be well formed. Where that fails, the file is damaged."""
    try:
        yield
    except FileError:
        raise
    except (*_BAD_BYTES, *_BAD_RECORDS, RefuseError) as error:
        cause = f"{type(error).__name__}: {error}"
        message = f"{path} is truncated, damaged, or no exported function ({cause})"
        raise FileError(message, hint="copy or export it again") from error


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"{problem}: {error.strerror or error}") from error


def _is_packed(name: str) -> bool:
    return not name.endswith(".npy")


def _check_size(path: Path, sizes: Sequence[int]) -> None:
    total = sum(sizes)
    if total > MAX_UNPACKED_BYTES or len(sizes) > MAX_MEMBERS:
        raise FileError(
            f"{path} is too large: its {len(sizes):,} members unpack to {total:,} B beside the "
            f"constants, and the limits are {MAX_MEMBERS:,} and {MAX_UNPACKED_BYTES:,} B"
        )


def as_json(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()


def as_npy(array: NDArray[Any]) -> bytes:
    """NumPy's format has no bfloat16, so those are kept as their bits."""
    file = io.BytesIO()
    np.lib.format.write_array(file, array.view(U16) if array.dtype == BF16 else array, (1, 0))
    return file.getvalue()


def from_npy(data: bytes, shape: list[int], dtype: DType) -> NDArray[Any]:
    """The manifest repeats what the header says, which is Python and so is not read."""
    header = 10 + int.from_bytes(data[8:10], "little")
    return np.frombuffer(data, dtype, offset=header).reshape(shape)
