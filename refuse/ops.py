"""The scalar operations that graphs and kernels share.

An op that has a NumPy ufunc's name has that ufunc's meaning. Its operands have one dtype, which
is also the result's, except that a predicate gives bool. The other ops are:

    where(c, a, b)   a where the bool c holds, otherwise b
    cast(x)          x.astype(result dtype), which rounds
    bitcast(x)       x.view(result dtype), of the same size
    demote(x)        an f32 value that counts as a 16-bit float from here on, and like any
                     16-bit float is rounded only where it must be
    promote(x)       a 16-bit float as float64, because NumPy says so and not the user
    erf, erfc        the error function and its complement
    rsqrt(x)         1 / sqrt(x)
    ldexp(x, n)      NumPy's, with an int32 n
"""

from typing import NamedTuple


class Op(NamedTuple):
    arity: int
    kinds: str  # the operands it takes: b for bool, i for integers, f for floats
    cost: int  # roughly, GPU instructions for one f32 element


def _each(names: str, arity: int, kinds: str, cost: int) -> dict[str, Op]:
    return dict.fromkeys(names.split(), Op(arity, kinds, cost))


OPS: dict[str, Op] = {
    **_each("cast bitcast", 1, "bif", 1),
    **_each("demote promote", 1, "f", 0),
    **_each("where", 3, "bif", 1),
    **_each("equal not_equal less less_equal greater greater_equal", 2, "bif", 1),
    **_each("maximum minimum", 2, "bif", 1),
    **_each("add subtract multiply", 2, "if", 1),
    **_each("negative absolute", 1, "if", 1),
    **_each("floor_divide remainder fmod power", 2, "if", 50),
    **_each("bitwise_and bitwise_or bitwise_xor", 2, "bi", 1),
    **_each("invert", 1, "bi", 1),
    **_each("left_shift right_shift", 2, "i", 2),
    **_each("bitwise_count", 1, "i", 2),
    **_each("gcd", 2, "i", 100),
    **_each("rint floor ceil trunc signbit", 1, "f", 1),
    **_each("fmax fmin copysign", 2, "f", 1),
    **_each("divide nextafter ldexp", 2, "f", 8),
    **_each("sqrt rsqrt exp exp2", 1, "f", 8),
    **_each("expm1 log log2 log10 log1p tanh erf erfc cbrt sinh cosh", 1, "f", 20),
    **_each("arcsin arccos arctan arcsinh arccosh arctanh", 1, "f", 30),
    **_each("arctan2 hypot logaddexp logaddexp2", 2, "f", 40),
    **_each("sin cos tan", 1, "f", 50),
}

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
PREDICATES = COMPARISONS | {"signbit"}
COMMUTATIVE = frozenset({"add", "multiply", "equal", "not_equal", "bitwise_and", "bitwise_or"})

# Ops whose result jumps when an operand moves a little. They see 16-bit operands rounded, as
# NumPy's do, and nothing that feeds them is approximated.
DISCONTINUOUS = PREDICATES | {
    *("rint", "floor", "ceil", "trunc", "floor_divide", "remainder", "fmod"),
    *("nextafter", "bitcast"),
}

# Kernels may also use fma(a, b, c), and these f32 ops, good to about 2**-15 with the right
# special values, for values that reach only 16-bit results.
APPROXIMATE = {name: f"approx_{name}" for name in ("divide", "exp", "tanh", "erf", "erfc")}
# Two are shorter still where less is asked: `flushing_exp` gives 0 for a subnormal result, and
# `divide_by_large` needs a divisor of at least 1.
