"""nvFuser's data types, and which one an op computes in."""

import enum
import functools
import operator
from dataclasses import dataclass
from typing import Any

from refuse import ir, sizes as sz
from refuse.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U64, DType, is_float, is_half, limits
from refuse.errors import DTypeError, UnsupportedError
from refuse.graph import build, interpret
from refuse.ir import Node


class DataType(enum.Enum):
    """The element types. `Int` has 64 bits, and `Null` stands for a type that is not given."""

    Double = "float64"
    Float = "float32"
    Half = "float16"
    BFloat16 = "bfloat16"
    Int = "int64"
    Int32 = "int32"
    UInt64 = "uint64"
    Index = "index"
    Bool = "bool"
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    Float8_e8m0fnu = "float8_e8m0fnu"
    Float4_e2m1fn = "float4_e2m1fn"
    Float4_e2m1fn_x2 = "float4_e2m1fn_x2"
    Null = "null"

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


_OURS = {DataType(x.name): x for x in (F64, F32, F16, BF16, I64, I32, U64, BOOL)}
_OURS[DataType.Index] = I64
_BUILT_IN: dict[object, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}

_DIVISIONS = {"floor_divide": operator.floordiv, "fmod": operator.mod, "remainder": operator.mod}
_ON_SIZES: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "cast": operator.pos,
    "negative": operator.neg,
    "maximum": max,
    "minimum": min,
    **_DIVISIONS,
}


def our_dtype(dtype: object, caller: str) -> DType:
    if not isinstance(dtype, DataType) or dtype is DataType.Null:
        raise DTypeError(f"{caller} needs a DataType, not {dtype!r}")
    if dtype not in _OURS:
        hint = "refuse has no complex numbers, and no floats of 8 or 4 bits"
        raise UnsupportedError(f"{caller}: {dtype!r} is not supported", hint=hint)
    return _OURS[dtype]


def data_type(dtype: object) -> DataType:
    """The DataType of a PyTorch or NumPy dtype, or of a Python number's type."""
    name = _BUILT_IN.get(dtype, str(dtype))
    try:
        return DataType(name.removeprefix("torch."))
    except ValueError:
        raise DTypeError(f"there is no DataType for {dtype}") from None


@dataclass(frozen=True)
class Number:
    """A scalar. It counts for less in promotion than a tensor of rank 0."""

    node: Node


Value = Node | Number


def node_of(value: Value) -> Node:
    return value.node if isinstance(value, Number) else value


def exact(number: Any, dtype: DType) -> Node:
    """A constant, which may be a size that varies. As an integer, that is still a bare one."""
    node = ir.constant(number, dtype)
    return ir.Constant(number, dtype) if sz.varies(number) and dtype.kind == "i" else node


def folded(node: Node) -> Node:
    """A scalar as a constant, unless it waits for an input, or is a float made from sizes."""
    made_from = ir.ancestors([node])
    if not node.operands or any(isinstance(x, ir.Scalar) for x in made_from):
        return node
    if any(isinstance(x, ir.Constant) and sz.varies(x.value) for x in made_from):
        return _as_size(node) or node
    (value,) = interpret.evaluate([node], {})
    return ir.Constant(value.item(), node.dtype)


def _as_size(node: Node) -> Node | None:
    """Integer arithmetic on sizes that vary, where it cannot wrap."""
    operands = [folded(x) for x in node.operands]
    if not isinstance(node, ir.Pointwise) or node.op not in _ON_SIZES or node.dtype.kind != "i":
        return None
    values = [x.value for x in operands if isinstance(x, ir.Constant) and x.dtype.kind == "i"]
    if len(values) < len(operands):
        return None
    if node.op in _DIVISIONS and (values[0] < 0 or values[1] < 1):  # C and Python may then differ
        return None
    value = _ON_SIZES[node.op](*values)
    lowest, highest = limits(node.dtype)
    return exact(value, node.dtype) if lowest <= value <= highest else None


def typed(value: Value, dtype: DType) -> Node:
    converted = build.cast(node_of(value), dtype)
    return folded(converted) if isinstance(value, Number) else converted


def scalar_for(dtype: DType, value: Value, what: str) -> Node:
    """A scalar that stands among elements of `dtype`. It may not be a float among integers."""
    node = node_of(value)
    if node.shape or (is_float(node.dtype) and not is_float(dtype)):
        raise DTypeError(f"{what} must be a scalar that {dtype} can hold, not {node}")
    return typed(value, dtype)


def may_overflow(value: Value, dtype: DType) -> bool:
    """Whether this is an `Int` scalar that is not known to fit in the integer `dtype`."""
    if not isinstance(value, Number) or value.node.dtype != I64:
        return False
    lowest, highest = limits(dtype)
    return not (isinstance(value.node, ir.Constant) and lowest <= value.node.value <= highest)


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers and 2 for floats."""
    if dtype == BOOL:
        return 0
    return 2 if is_float(dtype) else 1


def common_dtype(*values: Value) -> DType:
    """Tensors with axes outrank those without, which outrank scalars, within a category."""

    def priority(value: Value) -> tuple[int, bool, bool]:
        node, is_tensor = node_of(value), isinstance(value, Node)
        return category(node.dtype), is_tensor, node.ndim > 0

    best = max(map(priority, values))
    return functools.reduce(_wider, (node_of(x).dtype for x in values if priority(x) == best))


def _wider(a: DType, b: DType) -> DType:
    if a == b or a.itemsize != b.itemsize:
        return max(a, b, key=lambda dtype: dtype.itemsize)
    return F32 if is_half(a) else I64
