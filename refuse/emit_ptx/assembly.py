"""Inline PTX inside LLVM IR, and the arithmetic that only a GPU has."""

from collections.abc import Sequence

from refuse.dtypes import BOOL, F16, F32, I32, U8, U16, U32, DType
from refuse.llvm.builder import Function, Value, type_name
from refuse.maths.values import Machine

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f"}


def ptx(
    code: Function,
    text: str,
    *args: Value,
    results: Sequence[DType] = (),
    tied: Sequence[Value] = (),
    pure: bool = False,
) -> list[Value]:
    """Emit `text`, whose operands `$0`, `$1`, ... are the results and then the arguments.

    `tied` values are results that are read as well. Only `pure` text may be moved or merged.
    """
    dtypes = [*results, *(value.dtype for value in tied)]
    types = [type_name(dtype) for dtype in dtypes]
    constraints = [f"={_CONSTRAINTS[t]}" for t in types] + [_CONSTRAINTS[arg.type] for arg in args]
    constraints += [str(k) for k in range(len(results), len(dtypes))]
    constraints += [] if pure else ["~{memory}"]
    returned = "void" if not types else types[0] if len(types) == 1 else f"{{{', '.join(types)}}}"
    effects = "" if pure else "sideeffect "
    attributes = "nounwind memory(none)" if pure else "convergent nounwind"
    operands, letters = ", ".join(map(str, (*args, *tied))), ",".join(constraints)
    call = f'call {returned} asm {effects}"{text}", "{letters}"({operands}) {attributes}'
    if not types:
        code.emit(call)
        return []
    name = code.let(call)
    if len(types) == 1:
        return [Value(code, name, dtypes[0])]
    return [code.value(f"extractvalue {returned} {name}, {k}", x) for k, x in enumerate(dtypes)]


def elect(code: Function) -> Value:
    """True in one thread of the warp, always the same."""
    return ptx(code, "elect.sync _|$0, -1;", results=[BOOL])[0]


def operand_list(first: int, count: int) -> str:
    names = ", ".join(f"${k}" for k in range(first, first + count))
    return names if count == 1 else f"{{{names}}}"


def to_words(value: Value) -> list[Value]:
    """A value's bits, in 32-bit registers."""
    nbytes = value.lanes * value.dtype.itemsize
    if nbytes < 4:
        return [value.view(U8 if nbytes == 1 else U16).instruction("zext", U32)]
    words = value.view(U32)
    return [words.lane(k) for k in range(words.lanes)]


def from_words(words: Sequence[Value], dtype: DType, lanes: int) -> Value:
    nbytes = lanes * dtype.itemsize
    if nbytes < 4:
        return words[0].instruction("trunc", U8 if nbytes == 1 else U16).view(dtype)
    return words[0].code.vector(words).view(dtype)


class Gpu(Machine):
    has_exp2 = has_log2 = divides_slowly = packs_bytes = True

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def exp2(self, x: Value) -> Value:
        return _each("ex2.approx.ftz.f32 $0, $1;", x)

    def log2(self, x: Value, subnormals: bool = True) -> Value:
        return _each(f"lg2.approx{'' if subnormals else '.ftz'}.f32 $0, $1;", x)

    def sqrt(self, x: Value) -> Value:
        return _each("sqrt.approx.f32 $0, $1;", x)

    def reciprocal(self, x: Value) -> Value:
        return _each("rcp.approx.ftz.f32 $0, $1;", x)

    def rsqrt(self, x: Value, subnormals: bool = True) -> Value:
        return _each(f"rsqrt.approx{'' if subnormals else '.ftz'}.f32 $0, $1;", x)

    def divide(self, x: Value, y: Value) -> Value:
        return _each("div.full.f32 $0, $1, $2;", x, y)

    def saturate(self, x: Value) -> Value:
        return _each("cvt.sat.f32.f32 $0, $1;", x)  # which ptxas folds into what makes x

    def to_int32(self, x: Value) -> Value:
        return _each("cvt.rzi.s32.f32 $0, $1;", x, dtype=I32)  # into which ptxas folds a rounding

    def has_conversion(self, half: DType) -> bool:
        return half == F16 or self.capability >= 80


def _each(text: str, *args: Value, dtype: DType = F32) -> Value:
    code = args[0].code
    return code.each_lane(lambda *x: ptx(code, text, *x, results=[dtype], pure=True)[0], *args)
