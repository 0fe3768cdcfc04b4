"""The scalar operations that graphs and kernels share: one row of facts for each.

An op that has a NumPy ufunc's name has that ufunc's meaning. Its operands have one dtype, which
is also the result's, except that a predicate gives bool. The other ops of a graph are:

    where(c, a, b)   a where the bool c holds, otherwise b
    cast(x)          x.astype(result dtype), which rounds
    bitcast(x)       x.view(result dtype), of the same size
    demote(x)        an f32 value that counts as a 16-bit float from here on, and like any
                     16-bit float is rounded only where it must be
    promote(x)       a 16-bit float as float64, because NumPy says so and not the user
    coerce(x)        any other operand as float64, because the one that it meets is
    erf, erfc        the error function and its complement
    rsqrt(x)         1 / sqrt(x)
    ldexp(x, n)      NumPy's, with an int32 n
    philox(i, s, o)  word i % 4 of Philox's block i // 4, for the seed s and the offset o: a uint32
                     from three uint64. Kernels spell it out in simpler ops.
"""

import math
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np

from refuse.dtypes import BOOL, F64, U32, U64, DType, is_float, limits


class Trait(Flag):
    NONE = 0
    PREDICATE = auto()  # it gives bool
    COMMUTATIVE = auto()  # swapping its operands changes no bit
    # Its result jumps when an operand moves a little. It sees 16-bit operands rounded, as NumPy's
    # does, and nothing that feeds it is approximated.
    DISCONTINUOUS = auto()
    TRANSCENDENTAL = auto()
    APPROXIMABLE = auto()  # kernels may use `approx_<name>` where only 16-bit results follow
    DROPS_SIGN = auto()  # op(identity, x) may lose the sign of x, as 0.0 + -0.0 does


class Op(NamedTuple):
    arity: int
    kinds: str  # the operands it takes: b for bool, i for integers, f for floats
    cost: int  # roughly, GPU instructions for one f32 element
    traits: Trait = Trait.NONE
    identity: float | None = None  # an associative op that has one can reduce and scan
    reduction: str = ""  # what NumPy calls that reduction, if not by the op's name
    reference: Callable[..., Any] | None = None  # what it computes, if NumPy has no such ufunc


def _same(x: Any) -> Any:
    return x


def _power(x: Any, y: Any) -> Any:
    if is_float(x.dtype):
        return np.power(x.astype(F64), y)
    below_one = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)  # NumPy raises for these exponents
    return np.where(y < 0, below_one, np.power(x, np.maximum(y, 0)))


def philox_rounds(counter: list[Any], key: list[Any], apply: Callable[..., Any]) -> list[Any]:
    """Philox4x32-10, of Salmon and others: four random words, from four of counter, two of key."""

    def mixed(x: Any, multiplier: int, y: Any, key: Any) -> list[Any]:
        high = apply("bitwise_xor", apply("high_product", x, multiplier), y)
        return [apply("bitwise_xor", high, key), apply("multiply", x, multiplier)]

    for _ in range(10):
        w, x, y, z = counter
        counter = mixed(y, 0xCD9E8D57, x, key[0]) + mixed(w, 0xD2511F53, z, key[1])
        key = [apply("add", key[0], 0x9E3779B9), apply("add", key[1], 0xBB67AE85)]
    return counter


def _philox(position: Any, seed: Any, offset: Any) -> Any:
    def halves(x: Any) -> list[Any]:
        return [x.astype(U32), (x >> 32).astype(U32)]

    def apply(op: str, x: Any, y: Any) -> Any:
        return halves(x.astype(U64) * y)[1] if op == "high_product" else getattr(np, op)(x, y)

    words = philox_rounds(halves(offset) + halves(position >> 2), halves(seed), apply)
    return np.choose((position & 3).astype(int), words)


def _each(names: str, op: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), op)


_DISCONTINUOUS, _PREDICATE = Trait.DISCONTINUOUS, Trait.PREDICATE | Trait.DISCONTINUOUS
_FUNCTION, _APPROXIMABLE = Trait.TRANSCENDENTAL, Trait.TRANSCENDENTAL | Trait.APPROXIMABLE

OPS: dict[str, Op] = {
    **_each("cast coerce", Op(1, "bif", 1, reference=_same)),
    "bitcast": Op(1, "bif", 1, _DISCONTINUOUS),
    **_each("demote promote", Op(1, "f", 0, reference=_same)),
    "where": Op(3, "bif", 1),
    **_each("equal not_equal", Op(2, "bif", 1, _PREDICATE | Trait.COMMUTATIVE)),
    **_each("less less_equal greater greater_equal", Op(2, "bif", 1, _PREDICATE)),
    "signbit": Op(1, "f", 1, _PREDICATE),
    "maximum": Op(2, "bif", 1, identity=-math.inf, reduction="max"),
    "minimum": Op(2, "bif", 1, identity=math.inf, reduction="min"),
    "add": Op(2, "if", 1, Trait.COMMUTATIVE | Trait.DROPS_SIGN, identity=0, reduction="sum"),
    "multiply": Op(2, "if", 1, Trait.COMMUTATIVE, identity=1, reduction="prod"),
    "subtract": Op(2, "if", 1),
    **_each("negative absolute", Op(1, "if", 1)),
    **_each("floor_divide remainder fmod", Op(2, "if", 50, _DISCONTINUOUS)),
    "power": Op(2, "if", 50, _APPROXIMABLE, reference=_power),  # 4 to 40 with a literal; else 120
    "bitwise_and": Op(2, "bi", 1, Trait.COMMUTATIVE, identity=-1),
    "bitwise_or": Op(2, "bi", 1, Trait.COMMUTATIVE, identity=0),
    "bitwise_xor": Op(2, "bi", 1, identity=0),
    "invert": Op(1, "bi", 1),
    **_each("left_shift right_shift", Op(2, "i", 2)),
    "bitwise_count": Op(1, "i", 2),
    "philox": Op(3, "i", 12, reference=_philox),  # where four lanes share a block
    "gcd": Op(2, "i", 100, Trait.DROPS_SIGN, identity=0),
    **_each("rint floor ceil trunc", Op(1, "f", 1, _DISCONTINUOUS)),
    **_each("fmax fmin", Op(2, "f", 1, identity=math.nan)),
    "copysign": Op(2, "f", 1),
    "divide": Op(2, "f", 10, Trait.APPROXIMABLE),
    "nextafter": Op(2, "f", 8, _DISCONTINUOUS),
    "ldexp": Op(2, "f", 8),
    "sqrt": Op(1, "f", 10, Trait.APPROXIMABLE),
    "rsqrt": Op(1, "f", 4, reference=lambda x: 1 / np.sqrt(x.astype(F64))),
    "exp": Op(1, "f", 8, _APPROXIMABLE),
    "exp2": Op(1, "f", 4, _FUNCTION),
    "tanh": Op(1, "f", 14, _APPROXIMABLE),
    "erf": Op(1, "f", 16, _APPROXIMABLE, reference=np.vectorize(math.erf, otypes=[F64])),
    "erfc": Op(1, "f", 39, _APPROXIMABLE, reference=np.vectorize(math.erfc, otypes=[F64])),
    "expm1": Op(1, "f", 17, _APPROXIMABLE),
    **_each("log log2 log10 log1p", Op(1, "f", 26, _APPROXIMABLE)),
    **_each("arcsin arccos arctan", Op(1, "f", 20, _FUNCTION)),
    **_each("sinh cosh", Op(1, "f", 28, _FUNCTION)),
    **_each("cbrt arcsinh arccosh arctanh", Op(1, "f", 47, _FUNCTION)),
    "arctan2": Op(2, "f", 36, _FUNCTION),
    "hypot": Op(2, "f", 24, Trait.DROPS_SIGN, identity=0),
    "logaddexp": Op(2, "f", 55, _APPROXIMABLE | Trait.DROPS_SIGN, -math.inf),  # with 0; else 165
    "logaddexp2": Op(2, "f", 165, _FUNCTION | Trait.DROPS_SIGN, -math.inf),
    **_each("sin cos tan", Op(1, "f", 50, _FUNCTION)),  # 24, and the registers of a rare call
}


def _having(trait: Trait) -> frozenset[str]:
    return frozenset(name for name, op in OPS.items() if trait in op.traits)


PREDICATES, DISCONTINUOUS = _having(Trait.PREDICATE), _having(Trait.DISCONTINUOUS)
COMPARISONS = PREDICATES - {"signbit"}
COMMUTATIVE = _having(Trait.COMMUTATIVE)
ROUGH_COST = 5  # about how many instructions an approximate op takes
APPROXIMATE = {name: f"approx_{name}" for name in sorted(_having(Trait.APPROXIMABLE))}


def identity(op: str, dtype: DType) -> Any:
    """What a reduction by `op` starts from. For integers, infinities are the ends of the range."""
    number: Any = OPS[op].identity
    if is_float(dtype):
        return number
    if math.isinf(number):
        return int(min(limits(dtype)) if number < 0 else max(limits(dtype)))
    return int(np.array(number).astype(dtype))


def compute(op: str, args: Sequence[Any], dtype: DType) -> Any:
    """`op(*args)` in NumPy, as `dtype`."""
    if op == "bitcast":
        return args[0].view(np.uint8 if dtype == BOOL else dtype).astype(dtype)
    function = OPS[op].reference or getattr(np, op)
    return np.asarray(function(*args)).astype(dtype, copy=False)
