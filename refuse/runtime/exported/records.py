"""A variant and a tree as JSON records, and back. `docs/format.md` says what each field means."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refuse import sizes as sz
from refuse.kernel import Buffer, Kernel
from refuse.kernel.library import Address, LibraryCall, Matrix
from refuse.kernel.statements import Value
from refuse.kernel.tensor import TensorMap
from refuse.runtime.executable import Code, Executable, KernelLaunch, Memory
from refuse.runtime.exported.literals import DTYPES, literal, nest, skeleton, value_of
from refuse.runtime.function import Convention, HostProgram, HostStep, Result, real_power
from refuse.runtime.trees import Structure
from refuse.sizes.formulas import Formulas
from refuse.sizes.tree import Branch, Leaf, Tree

Record = dict[str, Any]

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")
_FUNCTIONS: dict[str, Any] = {name: getattr(operator, name) for name in _OPERATORS}
_FUNCTIONS |= {"abs": abs, "pow": real_power, "numpy.clip": np.clip}
_FUNCTIONS |= {f"numpy.{name}": x for name, x in vars(np).items() if isinstance(x, np.ufunc)}


class Stored(NamedTuple):
    """A variant, as a file has it."""

    executable: Executable
    convention: Convention
    constants: Sequence[int]  # the file's, which are the executable's last inputs
    specialized: Sequence[tuple[int, float]]  # the only value that each of some floats may have


def _numbers(numbers: Sequence[Any]) -> list[Any]:
    return list(map(literal, numbers))


def _read_numbers(data: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(value_of, data))


# Variants


def write_variant(stored: Stored, number_of: Callable[[Code], int]) -> Record:
    executable, convention, constants, specialized = stored
    return {
        "buffers": list(map(_write_memory, executable.buffers)),
        "scratch_bytes": executable.scratch_bytes,
        "constants": list(constants),
        "scalars": [dtype.name for dtype in executable.scalars],
        "host": _write_program(convention.scalars),
        "floats": [[position, literal(float(value))] for position, value in specialized],
        "launches": [_write_launch(launch, number_of) for launch in executable.launches],
        "results": list(map(_write_result, convention.results)),
        "structure": nest(convention.structure.skeleton, lambda *_: None, "the result"),
    }


def read_variant(data: Record, arch: str, codes: Sequence[Code]) -> Stored:
    buffers = tuple(map(_read_memory, data["buffers"]))
    scalars = tuple(DTYPES[name] for name in data["scalars"])
    launches = tuple(_read_launch(launch, buffers, codes) for launch in data["launches"])
    executable = Executable(arch, buffers, data["scratch_bytes"], scalars, launches)
    results = tuple(map(_read_result, data["results"]))
    structure = Structure(skeleton(data["structure"]))
    convention = Convention(_read_program(data["host"]), results, structure)
    specialized = [(position, value_of(value)) for position, value in data["floats"]]
    return Stored(executable, convention, data["constants"], specialized)


def _write_memory(x: Memory) -> Record:
    return {
        "kind": x.kind,
        "name": x.name,
        "dtype": x.dtype.name,
        "shape": _numbers(x.shape),
        "strides": _numbers(x.strides),
        "lifetime": [x.lifetime.start, x.lifetime.stop],
        "misalignment": x.misalignment,
        "offset": x.offset,
    }


def _read_memory(x: Record) -> Memory:
    shape, strides = _read_numbers(x["shape"]), _read_numbers(x["strides"])
    place = range(*x["lifetime"]), x["misalignment"], x["offset"]
    return Memory(x["kind"], x["name"], shape, DTYPES[x["dtype"]], strides, *place)


# Kernels and launches


def write_kernel(kernel: Kernel, file: str) -> Record:
    return {
        "name": kernel.name,
        "file": file,
        "block": kernel.block,
        "cluster": kernel.cluster,
        "shared_bytes": kernel.shared_bytes,
        "buffers": [buffer.dtype.name for buffer in kernel.buffers],
        "written": [k for k, buffer in enumerate(kernel.buffers) if buffer in kernel.written],
        "scalars": [value.dtype.name for value in kernel.scalars],
        "maps": [kernel.buffers.index(x.buffer) for x in kernel.maps],
    }


def read_kernel(x: Record) -> Kernel:
    buffers = [Buffer("", DTYPES[name], range(0)) for name in x["buffers"]]
    written = {buffers[k] for k in x.get("written", ())}
    kernel = Kernel(x["name"], 0, x["block"], [], buffers, written)
    kernel.maps = [TensorMap(buffers[k], 0, (), (), 0) for k in x["maps"]]
    kernel.scalars = [Value(DTYPES[name]) for name in x["scalars"]]
    kernel.shared_bytes, kernel.cluster = x["shared_bytes"], x["cluster"]
    return kernel


def _write_launch(launch: KernelLaunch, number_of: Callable[[Code], int]) -> Record:
    code, sizes = launch.code, launch.sizes
    buffers = [
        {"buffer": k, "dtype": x.dtype.name, "span": _numbers([x.span.start, sz.length(x.span)])}
        for k, x in zip(launch.buffers, sizes.buffers, strict=True)
    ]
    if isinstance(code, LibraryCall):
        operands = [[k, _numbers(shape), _write_address(x)] for k, shape, x in code.operands]
        return {"buffers": buffers, "matmul": operands, "dtype": code.dtype.name}
    maps = [
        {
            "offset": literal(x.offset),
            "sizes": _numbers(x.sizes),
            "strides": _numbers(x.strides),
            "rows": x.rows,
            "tf32": x.tf32,
        }
        for x in sizes.maps
    ]
    return {
        "buffers": buffers,
        "kernel": number_of(code),
        "grid": literal(sizes.grid),
        "scalars": list(launch.scalars),
        "sizes": _numbers(launch.constants),
        "maps": maps,
    }


def _read_launch(data: Record, memory: Sequence[Memory], codes: Sequence[Code]) -> KernelLaunch:
    numbers = tuple(x["buffer"] for x in data["buffers"])
    buffers = [
        Buffer(memory[x["buffer"]].name, DTYPES[x["dtype"]], sz.span(*_read_numbers(x["span"])))
        for x in data["buffers"]
    ]
    if "matmul" in data:
        operands = (Matrix(k, _read_numbers(n), _read_address(x)) for k, n, x in data["matmul"])
        call = LibraryCall("matmul", tuple(operands), DTYPES[data["dtype"]])
        return KernelLaunch(call, Kernel("matmul", 1, 1, [], buffers, set()), buffers=numbers)
    code = codes[data["kernel"]]
    sizes = Kernel(code.kernel.name, value_of(data["grid"]), code.kernel.block, [], buffers, set())
    sizes.shared_bytes, sizes.cluster = code.kernel.shared_bytes, code.kernel.cluster
    for known, x in zip(code.kernel.maps, data["maps"], strict=True):
        buffer = buffers[code.kernel.buffers.index(known.buffer)]
        extents = _read_numbers(x["sizes"]), _read_numbers(x["strides"])
        offset, tf32 = value_of(x["offset"]), bool(x.get("tf32"))
        sizes.maps.append(TensorMap(buffer, offset, *extents, x["rows"], tf32))
    return KernelLaunch(code, sizes, _read_numbers(data["sizes"]), numbers, tuple(data["scalars"]))


def _write_address(address: Address) -> list[Any]:
    quotients = [[literal(k), _write_address(x), literal(n)] for k, x, n in address.quotients]
    return [literal(address.offset), _numbers(address.strides), quotients]


def _read_address(data: list[Any]) -> Address:
    offset, strides, listed = data
    quotients = tuple((value_of(k), _read_address(x), value_of(n)) for k, x, n in listed)
    return Address(value_of(offset), _read_numbers(strides), quotients)


# What the host computes


def _write_program(program: HostProgram) -> Record:
    def name(function: Any) -> Any:
        names = (name for name, known in _FUNCTIONS.items() if known is function)
        return next(names, None) or literal(function, "a function of the float arguments")

    return {
        "slots": [literal(x, "an operand of the float arguments") for x in program.rest],
        "steps": [
            [step.result, name(step.function), list(step.operands)] for step in program.steps
        ],
        "wanted": list(program.wanted),
        "unboxes": program.unboxes,
    }


def _read_program(x: Record) -> HostProgram:
    steps = tuple(HostStep(k, _FUNCTIONS[name], tuple(given)) for k, name, given in x["steps"])
    return HostProgram(_read_numbers(x["slots"]), steps, tuple(x["wanted"]), x["unboxes"])


def _write_result(result: Result) -> Record:
    source, value = result
    return {source: _write_program(value) if source == "host" else literal(value, "a result")}


def _read_result(data: Record) -> Result:
    ((source, value),) = data.items()
    return Result(source, _read_program(value) if source == "host" else value_of(value))  # type: ignore[arg-type]


# Trees. A node refers only to later ones, so there is no circle.


def write_tree(tree: Tree) -> list[Record]:
    nodes = [node for node in tree.top if node]
    records = []
    for node in nodes:  # which grow as the walk goes on
        record: Record = {"steps": list(node.formulas.steps)}
        if isinstance(node, Leaf):
            record |= node.variant
        else:
            record |= {"test": node.test, "equality": node.is_equality}
            for name, side in zip(("no", "yes"), node.sides, strict=True):
                record[name] = len(nodes) if side else None
                if side:
                    nodes.append(side)
        records.append(record)
    return records


def read_tree(records: list[Record], dims: int) -> Tree:
    """Each leaf's variant is its record."""
    tree = Tree(dims)
    places: dict[int, tuple[list[Any], int, int]] = {0: (tree.top, 0, dims)}
    for number, record in enumerate(records):
        sides, side, first = places.pop(number)
        formulas, count = Formulas(first, record["steps"]), first + len(record["steps"])
        if "test" not in record:
            sides[side] = Leaf(formulas, record)
            continue
        sides[side] = branch = Branch(formulas, record["test"], record["equality"], [None, None])
        for outcome, name in enumerate(("no", "yes")):
            if record[name] is not None:
                places[record[name]] = branch.sides, outcome, count
    if places:
        raise ValueError("the tree lacks a node")
    return tree
