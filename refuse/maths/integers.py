"""Integer ops with NumPy's result for every operand, even where an instruction would trap."""

from refuse.dtypes import unsigned
from refuse.maths.control import any_lane, out_of_line
from refuse.maths.values import Value


def _is_signed(x: Value) -> bool:
    return x.dtype.kind == "i"


def _unsigned(x: Value) -> Value:
    return x.view(unsigned(x.dtype))


def absolute(x: Value) -> Value:
    return (x < 0).select(-x, x) if _is_signed(x) else x


def _safe_divisor(y: Value) -> Value:
    """y, with 1 for the divisors that can trap. All of those leave a remainder of 0."""
    can_trap = y.equals(0) | y.equals(-1) if _is_signed(y) else y.equals(0)
    return can_trap.select(1, y)


def _has_wrong_sign(rest: Value, y: Value) -> Value:
    return rest.differs(0) & ((rest ^ y) < 0)


def fmod(x: Value, y: Value) -> Value:
    return x % _safe_divisor(y)


def _is_positive_literal(y: Value) -> bool:
    return _is_signed(y) and y.number is not None and y.number > 0


def remainder(x: Value, y: Value) -> Value:
    if _is_positive_literal(y):
        return x - floor_divide(x, y) * y
    rest = fmod(x, y)
    return _has_wrong_sign(rest, y).select(rest + y, rest) if _is_signed(x) else rest


def floor_divide(x: Value, y: Value) -> Value:
    if _is_positive_literal(y):
        if y.number.bit_count() == 1:
            return x >> (y.number.bit_length() - 1)
        last = 8 * x.dtype.itemsize - 1
        sign = x >> last  # x // y = ~(~x // y). The mask tells LLVM that the top bit is clear.
        return (_unsigned((x ^ sign) & (2**last - 1)) // y.number).view(x.dtype) ^ sign
    divisor = _safe_divisor(y)
    quotient = x // divisor
    if _is_signed(x):
        quotient = _has_wrong_sign(x - quotient * divisor, y).select(quotient - 1, quotient)
        quotient = y.equals(-1).select(-x, quotient)
    return y.equals(0).select(0, quotient)


def left_shift(x: Value, count: Value) -> Value:
    return (_unsigned(count) < 8 * x.dtype.itemsize).select(x << count, 0)


def right_shift(x: Value, count: Value) -> Value:
    width = 8 * x.dtype.itemsize
    fits = _unsigned(count) < width
    if _is_signed(x):
        return x >> fits.select(count, width - 1)
    return fits.select(x >> count, 0)


def high_product(x: Value, y: Value) -> Value:
    return x.code.high_product(*x.code.align(x, y))


def bitwise_count(x: Value) -> Value:
    return x.code.intrinsic("ctpop", _unsigned(absolute(x))).view(x.dtype)


@out_of_line
def power(x: Value, y: Value) -> Value:
    """By squaring. A negative exponent gives the true result truncated, which is mostly 0."""
    result = x.code.variable(x.code.constant(1, x.dtype).spread(x.lanes))
    square, bits = x.code.variable(x), x.code.variable(_unsigned(absolute(y)))
    with x.code.while_(lambda: any_lane(bits.get().differs(0))):
        product, factor, left = result.get(), square.get(), bits.get()
        result.set((left & 1).equals(0).select(product, product * factor))
        square.set(factor * factor)
        bits.set(left >> 1)
    return ((y < 0) & absolute(x).differs(1)).select(0, result.get())


@out_of_line
def gcd(x: Value, y: Value) -> Value:
    """By Euclid's method. A lane that has finished keeps its values."""
    first, second = (x.code.variable(_unsigned(absolute(each))) for each in (x, y))
    with x.code.while_(lambda: any_lane(second.get().differs(0))):
        a, b = first.get(), second.get()
        first.set(b.equals(0).select(a, b))
        second.set(fmod(a, b))
    return first.get().view(x.dtype)
