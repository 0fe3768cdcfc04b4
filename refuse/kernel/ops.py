"""The ops that only kernels have, beside those of `refuse.ops`. An emitter must know both.

thread(), block()     this thread's number in its block, and the block's in the grid
lane()                the vector 0, 1, 2, ...
window(a, b, n)       as many lanes as a has, from lane n of a followed by b
fma(a, b, c)          a * b + c, rounded once
quotient(x, n)        x // n, for x >= 0 and n > 0
high_product(x, y)    the upper half of the unsigned product
"""

from refuse.ops import APPROXIMATE

# f32 ops that need be good only to about 2**-15, with the right special values, and the exact op
# that may stand for each. Some are shorter still where less is asked: the `flushing` ones give 0
# for a subnormal result, and `divide_by_large` needs a divisor of at least 1.
EXACT = {approximate: exact for exact, approximate in APPROXIMATE.items()}
EXACT |= {"flushing_exp": "exp", "flushing_exp2": "exp2", "divide_by_large": "divide"}
