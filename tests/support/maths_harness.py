"""Compiles single scalar ops, for the host or for NVPTX, without the rest of the compiler."""

import ctypes
import functools
import importlib.util
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from refuse.dtypes import BOOL, F16, F32, F64, I32, U8, U32
from refuse.emit_ptx.assembly import Gpu
from refuse.llvm import scalar
from refuse.llvm.builder import Function, Module, Value, type_name
from refuse.maths.values import Machine

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


class F16CHost(Machine):
    def has_conversion(self, half):
        return half == F16


class PackingHost(Machine):
    packs_bytes = True


class FlushingHost(Machine):
    divides_slowly = True

    def reciprocal(self, x):
        return _flush(1.0 / _flush(x))


class RoughHost(Machine):
    """A GPU's approximate instructions, each as wrong as its documentation allows."""

    has_exp2 = has_log2 = divides_slowly = True

    def exp2(self, x):
        return _flush(_perturb(scalar.apply("exp2", [_wide(x)], F64), x, 2))

    def log2(self, x, subnormals=True):
        exact = scalar.apply("log2", [_wide(x if subnormals else _flush(x))], F64)
        size = x.code.intrinsic("fabs", exact)
        moved = _goes_up(x).select(exact + 2.0**-22, exact - 2.0**-22).convert(F32)
        return ((size < 1.0) & (size > 0.0)).select(moved, _perturb(exact, x, 2))

    def sqrt(self, x):
        return _perturb(x.code.intrinsic("sqrt", _wide(x)), x, 2)

    def reciprocal(self, x):
        return _flush(_perturb(1.0 / _wide(_flush(x)), x, 1))

    def rsqrt(self, x, subnormals=True):
        return _perturb(scalar.apply("rsqrt", [_wide(x if subnormals else _flush(x))], F64), x, 2)

    def divide(self, x, y):
        return _perturb(_wide(x) / _wide(y), x, 2)


def _wide(x):
    return x.instruction("fpext", F64)


def _flush(x):
    return (x.code.intrinsic("fabs", x) < 2.0**-126).select(x * 0.0, x)


def _goes_up(seed):
    return (seed.view(U32) * 0x9E3779B1).view(I32) < 0


def _perturb(exact, seed, ulps):
    """The farthest f32 within `ulps` of an f64, on a side that the seed picks."""
    nearest = exact.instruction("fptrunc", F32)
    size, nearest_size = (exact.code.intrinsic("fabs", x) for x in (exact, _wide(nearest)))
    bits = nearest.view(U32)
    above = bits + ulps - (nearest_size > size).instruction("zext", U32)
    below = bits - ulps + (nearest_size < size).instruction("zext", U32)
    moved = _goes_up(seed).select(above, below).view(F32)
    is_inexact = nearest_size.differs(size) & (size > 2.0**-140) & (size < 3.4e38)
    return is_inexact.select(moved, nearest)


def define(module, name, op, dtypes, result, lanes, convention="", literal=None):
    """Add `name(out, *operands)`, which applies the op once. `lanes` has one entry per operand."""
    code = Function(module)
    args = []
    for k, (dtype, count) in enumerate(zip(dtypes, lanes, strict=True)):
        stored = U8 if dtype == BOOL else dtype
        align = min(16, count * stored.itemsize) if convention else 1
        text = f"load {type_name(stored, count)}, ptr %p{k}, align {align}"
        loaded = code.value(text, stored, count)
        args.append(loaded.differs(0) if dtype == BOOL else loaded)
    if literal:
        args.insert(literal[0], code.constant(literal[1], result))
    value = scalar.apply(op, args, result)
    assert isinstance(value, Value) and (value.dtype, value.lanes) == (result, max(lanes))
    if result == BOOL:
        value = value.instruction("zext", U8)
    align = min(16, value.lanes * result.itemsize) if convention else 1
    code.emit(f"store {value}, ptr %out, align {align}")
    code.emit("ret void")
    params = "".join(f", ptr %p{k}" for k in range(len(args)))
    code.finish(name, f"{convention} void @{name}(ptr %out{params})")


def _define_loop(module, dtypes, lanes):
    """Add `loop(count, out, *operands)`, which calls `step` along the arrays."""
    code = Function(module)
    with code.loop(Value(code, "%count", I32)) as i:
        pointers = [
            "ptr " + code.let(f"getelementptr i8, ptr %p{k}, {i * (dtype.itemsize * count)}")
            for k, (dtype, count) in enumerate(zip(dtypes, lanes, strict=True))
        ]
        code.emit(f"call void @step({', '.join(pointers)})")
    code.emit("ret void")
    params = "".join(f", ptr %p{k}" for k in range(len(dtypes)))
    code.finish("loop", f"void @loop(i32 %count{params})")


def _parse(module):
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def host_features():
    return llvm.get_host_cpu_features()


def on_host(op, result, machine=None, lanes=8, uniform=(), literal=None):
    """The op as a function of 1-d arrays. The operands listed in `uniform` are scalars.

    A `literal` is the position and the value of one more operand.
    """
    return lambda *arrays: run(op, arrays, result, machine, lanes, uniform, literal)


def run(op, arrays, result, machine=None, lanes=8, uniform=(), literal=None):
    size = len(arrays[0])
    arrays = [np.resize(x, size + -size % lanes) for x in arrays]
    if uniform:
        arrays = [x if k in uniform else x.repeat(lanes) for k, x in enumerate(arrays)]
    out = np.zeros(max(map(len, arrays)), result)
    counts = [1 if k in uniform else lanes for k in range(len(arrays))]

    module = Module(machine or Machine())
    dtypes = [x.dtype for x in arrays]
    define(module, "step", op, dtypes, result, counts, literal=literal)
    _define_loop(module, [result, *dtypes], [lanes, *counts])
    target = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=host_features().flatten(), jit=True
    )
    with llvm.create_mcjit_compiler(_parse(module), target) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_void_p] * (1 + len(arrays)))
        loop = signature(engine.get_function_address("loop"))
        loop(len(out) // lanes, *(x.ctypes.data for x in (out, *arrays)))
    return (out[::lanes] if uniform else out)[:size]


def find_ptxas():
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    return next((path for folder in folders for path in Path(folder).glob("*/bin/ptxas")), None)


@functools.cache
def _nvptx(arch):
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu=arch)


def to_ptx(signatures, arch, lanes):
    """One kernel for each `(op, operand dtypes, result dtype)`."""
    module = Module(Gpu(int(arch[3:5])))
    for number, (op, dtypes, result) in enumerate(signatures):
        define(module, f"{op}_{number}", op, dtypes, result, [lanes] * len(dtypes), "ptx_kernel")
    parsed = _parse(module)
    parsed.triple = "nvptx64-nvidia-cuda"
    return _nvptx(arch).emit_assembly(parsed)
