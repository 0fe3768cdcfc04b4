"""The disk cache saves work, and nothing that happens to it changes a result."""

import errno
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refuse
from refuse.jitting import backends
from refuse.llvm import native
from refuse.runtime import disk
from tests.support import check, forget_kernels

X = np.random.default_rng(0).standard_normal((24, 40)).astype(np.float32)

PROGRAM = """
import json, sys, numpy as np, refuse
def fn(x):
    return (x - x.mean(0)).cumsum(1)
for rows in (40, 48, 56):
    x = np.arange(rows * 32.0).reshape(rows, 32)
    np.testing.assert_allclose(refuse.jit(fn, device=sys.argv[1])(x), fn(x))
print(json.dumps(refuse.cache_info()._asdict()))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def work(device="cpu"):
    """Run as if in a new process. Returns how many compiles and disk hits that took."""
    forget_kernels()
    before = refuse.cache_info()
    check(lambda x: x * 3, X, device=device)
    after = refuse.cache_info()
    return after.compiles - before.compiles, after.disk_hits - before.disk_hits


COMPILED, FOUND = (1, 0), (0, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_eight_processes_at_once_and_then_one_that_compiles_nothing(folder, device):
    def run(count):
        command, root = [sys.executable, "-c", PROGRAM, device], Path(refuse.__file__).parent.parent
        children = [subprocess.Popen(command, cwd=root, stdout=-1) for _ in range(count)]
        return [json.loads(child.communicate()[0]) for child in children]

    (needed,) = {each["compiles"] + each["disk_hits"] for each in run(8)}
    assert run(1) == [{"traces": 3, "compiles": 0, "disk_hits": needed}]
    assert [entry.suffix for entry in folder.iterdir()] == [".refuse"] * needed


def test_it_is_private(folder):
    assert [work(), work()] == [COMPILED, FOUND]
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert [work(), work()] == [COMPILED, FOUND]


DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[:-100],
    "one bit": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
    "longer": lambda data: data + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(folder, damage):
    work()
    (entry,) = folder.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert [work(), work()] == [COMPILED, FOUND]


def test_an_entry_under_another_name_is_ignored(folder):
    disk.write("one", b"1")
    disk._path("one").rename(disk._path("other"))
    assert disk.read("other") is None


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("call", ["mkdir", "open", "replace"])
def test_a_full_or_read_only_disk(folder, monkeypatch, number, call):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        assert [work(), work()] == [COMPILED, COMPILED]
    assert not list(folder.glob("*"))


def test_a_file_in_the_folders_place(folder):
    folder.write_text("mine")
    assert work() == COMPILED and folder.read_text() == "mine"


def test_it_drops_the_least_recently_used_and_only_its_own_files(folder, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 16_000)
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    for k in range(40):
        disk.write(str(k), bytes(1000))
        os.utime(disk._path(str(k)), (k, k))
        assert disk.read("0")
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= disk.MAX_BYTES
    assert disk.read("39") and not disk.read("1") and (folder / "notes.txt").exists()


def test_keys_cover_every_version_and_the_target(folder, cu, monkeypatch):
    def work_afresh(device="cuda"):
        backends._made.cache_clear()
        return work(device)

    assert [work_afresh(), work_afresh(), work_afresh("cuda:1")] == [COMPILED, FOUND, COMPILED]
    cu.version += 10
    assert work_afresh() == COMPILED
    monkeypatch.setattr(native, "VERSION", "another LLVM")
    assert work_afresh() == COMPILED
    monkeypatch.setattr(disk, "_source_version", lambda: "another refuse")
    assert [work_afresh(), work_afresh()] == [COMPILED, FOUND]
