"""The file: those of version 1 open for good, and one that is not sound gets a clear error."""

import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import refuse
from refuse import Dim, RefuseError, Spec
from refuse.dtypes import F16, F32
from refuse.runtime.exported import archive, hardware
from tests.export.version_1 import functions
from tests.support import assert_same

VERSION_1 = Path(__file__).parent / "version_1"
X = np.arange(12, dtype=F32).reshape(3, 4)


def check_layer(loaded):
    for rows in (1, 5, 40):
        given, same = (functions.layer_arguments(rows) for _ in range(2))
        actual, expected = loaded(*given), functions.layer(*same)
        assert_same(actual["y"], expected["y"], atol=1e-5)
        assert actual["facts"] == expected["facts"] and actual["facts"].rows == rows
        assert_same(given[1]["total"], same[1]["total"], atol=1e-5)


def test_version_1_for_a_cpu():
    manifest, _ = archive.read(VERSION_1 / "layer-x86-64.refuse")
    if manifest["processor"]["triple"] != hardware.processor()["triple"]:
        pytest.skip("its code is for x86-64 and Linux")
    check_layer(refuse.load(VERSION_1 / "layer-x86-64.refuse"))


@pytest.mark.gpu
def test_version_1_for_a_gpu():
    check_layer(refuse.load(VERSION_1 / "layer-sm_75.refuse"))


@pytest.mark.gpu
def test_version_1_with_tensor_maps():
    if refuse.jit(abs, "cuda").plan(X)._schedule.target.arch != "sm_90a":
        pytest.skip("needs Hopper")
    loaded, rng = refuse.load(VERSION_1 / "product-sm_90a.refuse"), np.random.default_rng(0)
    for rows in (2, 100):
        a, b = rng.random((rows, 64)).astype(F16), rng.random((64, 64)).astype(F16)
        assert_same(loaded(a, b), a @ b)


def test_version_1_for_a_gpu_launches_what_it_did(cu, monkeypatch):
    """Old PTX cannot be simulated, so this stops at the driver."""
    launches = []
    monkeypatch.setattr(refuse.driver.Function, "launch", lambda _, *args: launches.append(args))
    a, b = np.ones((100, 64), F16), np.ones((64, 64), F16)
    assert refuse.load(VERSION_1 / "product-sm_90a.refuse")(a, b).shape == (100, 64)
    ((grid, block, _, arguments, _, maps),) = launches
    assert (grid, block, arguments[3:], len(maps)) == (2, 256, (2,), 3)


@pytest.fixture
def path(tmp_path):
    path, table = tmp_path / "f.refuse", np.array([3, 1, 4, 1], F32)
    refuse.jit(lambda x: x * table).export(path, Spec((Dim("n", max=9), 4), F32), arch="cpu")
    return path


def rewrite(path, change=lambda manifest: None, without="", **more):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist() if name != without}
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in (members | {"manifest.json": json.dumps(manifest)} | more).items():
            new.writestr(name, data)


def test_it_is_a_zip_of_json_code_and_npy(path):
    with zipfile.ZipFile(path) as file:
        names = ["manifest.json", "constants/0.npy", "kernels/0.o", "variants/0.json"]
        assert file.namelist() == names
        assert json.loads(file.read("manifest.json"))["version"] == 1
        assert np.load(io.BytesIO(file.read("constants/0.npy"))).tolist() == [3, 1, 4, 1]


def test_exporting_again_gives_the_same_bytes(tmp_path):
    jitted, spec = refuse.jit(lambda x: x.sum(1)), Spec((3, Dim("n", max=200)), F32)
    jitted.export(tmp_path / "first", spec, arch="sm_80")
    jitted(X), jitted(X[:, :3].copy())
    jitted.export(tmp_path / "second", spec, arch="sm_80")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_truncated_file(path):
    whole = path.read_bytes()
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(RefuseError, match="truncated, damaged, or no exported function"):
            refuse.load(path)


def test_a_damaged_file_is_refused_or_right(path):
    whole, refused = path.read_bytes(), 0
    for position in range(0, len(whole), 7):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x5A]) + whole[position + 1 :])
        try:
            loaded = refuse.load(path)
        except RefuseError:
            refused += 1
        else:  # such as a member's date
            assert_same(loaded(X), X * np.array([3, 1, 4, 1], F32))
    assert refused > len(whole) // 10


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"change": lambda x: x.update(version=2)}, "format version 2.*\n.*update refuse"),
        ({"change": lambda x: x.update(format="other")}, "no exported function"),
        ({"change": lambda x: x.pop("dims")}, "damaged"),
        ({"change": lambda x: x["constants"][0].update(shape=[2**40])}, "damaged"),
        ({"change": lambda x: x["tree"][0].update(test=0, equality=True, no=0, yes=0)}, "damaged"),
        ({"change": lambda x: x["processor"]["features"].append("warp")}, "a CPU with warp, which"),
        ({"change": lambda x: x["processor"].update(triple="vax")}, "is for vax, and this is"),
        ({"without": "kernels/0.o"}, "damaged"),
        ({"without": "variants/0.json"}, "damaged"),
        ({"manifest.json": "[" * 100_000}, "damaged"),
        ({"variants/0.json": "{}"}, "damaged"),
    ],
)
def test_a_file_that_cannot_be_run(damage, message, path):
    rewrite(path, **damage)
    with pytest.raises(RefuseError, match=message):
        refuse.load(path)(X)


def test_a_file_that_unpacks_to_too_much(path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 1 << 20)
    rewrite(path, padding=bytes(2 << 20))
    with pytest.raises(RefuseError, match="too large.*1,048,576 B"):
        refuse.load(path)


def test_other_files(tmp_path):
    np.savez(tmp_path / "arrays.npz", X)
    problems = {"arrays.npz": "has no manifest.json", "none": "No such file", "": "Is a directory"}
    for name, message in problems.items():
        with pytest.raises(RefuseError, match=message):
            refuse.load(tmp_path / name)
    with pytest.raises(RefuseError, match="cannot write .*f: No such file"):
        refuse.jit(abs).export(tmp_path / "none" / "f", X)
    with pytest.raises(RefuseError, match="must be a path, not a ndarray"):
        refuse.jit(abs).export(X)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path, tmp_path / "pipe":
        with pytest.raises(RefuseError, match="is not a regular file"):
            refuse.jit(abs).export(path, X)
    assert (tmp_path / "pipe").is_fifo()

    (tmp_path / "link").symlink_to("file")
    refuse.jit(abs).export(tmp_path / "link", X, arch="cpu")
    assert (tmp_path / "link").is_symlink()
    assert_same(refuse.load(tmp_path / "file")(X), X)


def test_an_export_that_is_interrupted_leaves_the_old_file(path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "writestr", interrupt)
    with pytest.raises(KeyboardInterrupt):
        refuse.jit(abs).export(path, X)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before
