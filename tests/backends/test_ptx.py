"""The PTX that we emit assembles, for every architecture that we support. No GPU is needed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refuse
from benchmarks.chained_workloads import CHAINED
from benchmarks.workloads import WORKLOADS
from refuse import Spec
from tests.support import assert_same

ARCHITECTURES = ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]


def in_a_wheel(name):
    paths = (Path(folder, "nvidia", name, "bin", "ptxas") for folder in sys.path)
    return next(filter(Path.exists, paths), None)


@pytest.fixture(scope="module")
def ptxas():
    """The assembler from the nvidia-cuda-nvcc wheel, or else one on the PATH."""
    return in_a_wheel("cu13") or shutil.which("ptxas") or pytest.skip("needs ptxas")


def assemble(ptxas, plan, arch, folder):
    assert plan.kernels
    for kernel in plan.kernels:
        source = folder / "kernel.ptx"
        source.write_text(kernel.ptx)
        command = [ptxas, f"-arch={arch}", "-O1", source, "-o", folder / "kernel.cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, f"{kernel.name}: {done.stderr}"


def workloads_by_architecture():
    """Every workload for sm_90a, and for two of the others in turn, as all pairs take minutes."""
    others = [arch for arch in ARCHITECTURES if arch != "sm_90a"]
    for turn, name in enumerate(WORKLOADS):
        yield name, "full", "sm_90a"
        yield name, "full", others[turn % len(others)]
        yield name, "other", others[(turn + 2) % len(others)]


@pytest.mark.parametrize(("name", "size", "arch"), list(workloads_by_architecture()))
def test_workload_assembles(name, size, arch, ptxas, tmp_path):
    case = WORKLOADS[name].case(size)
    assemble(ptxas, refuse.jit(case.function).plan(*case.specs(), arch=arch), arch, tmp_path)


@pytest.mark.parametrize("wheel", ["cuda_nvcc", "cu13"], ids=["CUDA 12.4", "CUDA 13"])
@pytest.mark.parametrize("name", ["matmul", "gated_mlp", "linear_gelu", *CHAINED])
def test_wgmma_is_not_serialised(name, wheel, tmp_path):
    case, source = (WORKLOADS | CHAINED)[name].case("full"), tmp_path / "kernel.ptx"
    kernels = refuse.jit(case.function).plan(*case.specs(), arch="sm_90a").kernels
    (kernel,) = (each for each in kernels if "wgmma" in each.scheduler)
    source.write_text(kernel.ptx)
    assembler = in_a_wheel(wheel) or pytest.skip("needs that ptxas")
    command = [assembler, "-arch=sm_90a", "-v", source, "-o", tmp_path / "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "wgmma" in kernel.ptx and "registers" in report and "serialized" not in report
    assert " 0 bytes spill stores" in report and "C7517" not in report  # a wait that ptxas adds


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])
@pytest.mark.parametrize("name", ["attention_causal", "linear_cross_entropy"])
def test_a_chain_assembles_without_wgmma(name, arch, ptxas, tmp_path):
    case = CHAINED[name].case("other")
    assemble(ptxas, refuse.jit(case.function).plan(*case.specs(), arch=arch), arch, tmp_path)


def integer_work(x, rows):
    return x // (x + 3), np.cumsum(x, axis=1), x[rows].argmax(axis=0), (x > 0).all()


def float_work(x, rows):
    return np.log1p(x) % 3, np.maximum(x, 0).max(axis=1), x.var(axis=0), x[:64] @ x.T


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (integer_work, "int8"),
        (integer_work, "uint64"),
        (float_work, "float16"),
        (float_work, "bfloat16"),
        (float_work, "float64"),
    ],
)
def test_assorted_ops_assemble(fn, dtype, arch, ptxas, tmp_path):
    specs = Spec((1000, 520), dtype), Spec((77,), "int64")
    assemble(ptxas, refuse.jit(fn).plan(*specs, arch=arch), arch, tmp_path)


def marks_even_places(x, pick, bound, table, floor):
    """LLVM finds that a place's parity can be worked out in 16 bits, two lanes at a time."""
    peaks = x.max((0, 2), keepdims=True)
    np.maximum(table[1:], floor, out=table[1:])
    x.reshape(-1)[::2] = np.take_along_axis(table <= bound, pick, 0)
    return peaks, x


def shorts(x, y):
    return np.maximum(x + y, np.minimum(x, 7)) - y + np.arange(len(x), dtype=x.dtype, like=x)


TABLES = np.ones(544, np.int64), np.ones(544, np.int32), np.ones(543, np.int32)
PAIRED = [
    (marks_even_places, [np.zeros((12, 3, 7), np.int32), np.array([1]), *TABLES]),
    *((shorts, [np.arange(1 << 16).astype(x), np.full(1 << 16, 77, x)]) for x in ("i2", "u2")),
]


@pytest.mark.parametrize(("fn", "arguments"), PAIRED)
def test_no_integers_are_added_in_pairs(fn, arguments, ptxas, tmp_path):
    plan = refuse.jit(fn).plan(*arguments, arch="sm_90a")
    assert "mov.b32 {a0, a1}" in plan.kernels[0].ptx
    assert not any(re.search(r"\.[su]16x2", kernel.ptx) for kernel in plan.kernels)
    assemble(ptxas, plan, "sm_90a", tmp_path)


@pytest.mark.parametrize(("fn", "arguments"), PAIRED)
def test_what_would_be_added_in_pairs_is_right(fn, arguments, device):
    expected = fn(*map(np.copy, arguments))
    assert_same(refuse.jit(fn, device=device)(*map(np.copy, arguments)), expected)
