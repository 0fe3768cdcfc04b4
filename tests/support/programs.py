"""Random NumPy programs, as source text, with an estimate of every value in them.

A `Builder` writes one line at a time and runs it at once, so each step can look at the shapes,
dtypes and values so far. A step that NumPy refuses, or whose result would hang on rounding, is
left out. Lines come from templates in which `{0}` and `{1}` stand for operands.
"""

import inspect
import math
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from refuse.dtypes import SHORT_NAMES, is_float, is_half
from tests.support import estimates
from tests.support.estimates import FUNCTION_ERROR, Estimate, Unsuitable, require

MOST_ELEMENTS = 20_000
LENGTHS = [2, 3, 1, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 64, 100, 128, 257, 512, 1031, 4100]


def each(template, names):
    return [template.replace("NAME", name) for name in names.split()]


# These round once at most, and pass on their operands' errors smoothly.
ARITHMETIC = [
    *each("{0} NAME {1}", "+ - * + - *"),
    *each("np.NAME({0}, {1})", "maximum minimum fmax fmin"),
    *each("np.NAME({0})", "square positive fabs sqrt"),
    *("-{0}", "abs({0})", "{0} ** 2", "np.clip({0}, 1, 5)", "np.clip({0}, {1}, 4)"),
]
SMOOTH_FUNCTIONS = each("np.NAME({0})", "exp exp2 expm1 tanh arctan arcsinh sinh cosh cbrt")

# These need exact operands.
OTHER_FUNCTIONS = [
    *each("np.NAME({0})", "sin cos tan arcsin arccos arccosh arctanh log log2 log10 log1p"),
    *each("np.NAME({0})", "deg2rad rad2deg"),
    *each("np.NAME(abs({0} * 1.0), {1})", "logaddexp logaddexp2"),  # no cancellation near 0
    *("np.hypot({0}, {1})", "np.logaddexp({0}, 0)", "10.0 ** {0}"),
    *each("{0} ** NAME", "-1.5 2.2 5"),
]
JUMPS = [
    *each("{0} NAME {1}", "< <= == != > >= % & | ^ << >>"),
    *each("np.NAME({0}, {1})", "fmod gcd lcm heaviside logical_and logical_or logical_xor"),
    *each("np.NAME({0})", "floor ceil trunc rint round sign logical_not bitwise_count"),
    *each("np.NAME({0})", "isnan isinf isfinite"),
    "~{0}",
]

# These also see the sign of a zero or a NaN, which a sum or a maximum leaves open.
SIGNED_JUMPS = ["{0} // {1}", "np.signbit({0})", "np.copysign({0}, {1})"]
SIGNED_FUNCTIONS = ["np.power({0}, {1})", "{0} ** 3", "np.arctan2({0}, {1})"]

# Ufuncs that reduce and accumulate, beside `add` and `multiply`.
ON_ANY_DTYPE = ["maximum", "minimum", "fmax", "fmin", "logical_and", "logical_or", "logical_xor"]
ON_INTEGERS = ["bitwise_and", "bitwise_or", "bitwise_xor", "gcd"]
ROUNDING = ["hypot", "logaddexp", "logaddexp2"]


def numbers(seed, count, dtype, extreme):
    """Small whole numbers. If `extreme`, any integers, or floats with some NaN and infinity."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(count) < 0.7
    if dtype.kind in "iu" and extreme:
        return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    values = rng.integers(0 if dtype.kind == "u" else -8, 9, count).astype(float)
    if extreme:
        values[rng.random(count) < 0.02] = rng.choice([np.nan, np.inf, -np.inf])
    return values.astype(dtype)


SCRIPT = """
import ml_dtypes
import numpy as np

import refuse


{numbers}

def fn({names}):
    {body}


def arguments():
    return [
        {arguments}
    ]
"""


@dataclass(repr=False)
class Program:
    source: str  # defines `fn` and `arguments`
    results: list[Estimate]
    arguments_after: list[Estimate]  # of those that are arrays
    mutates: bool

    def __repr__(self):
        return "<the program below>"

    def load(self):
        """The function, and fresh arguments for it."""
        scope = {}
        exec(compile(self.source, "<random program>", "exec"), scope)
        return scope["fn"], scope["arguments"]()


@dataclass(eq=False)
class Value:
    name: str
    estimate: Estimate
    is_used: bool = False

    def __str__(self):
        self.is_used = True
        return self.name

    @property
    def shape(self):
        return self.estimate.array.shape

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def dtype(self):
        return self.estimate.array.dtype


@contextmanager
def quietly():
    """Random programs divide by zero and average nothing."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


class Builder:
    def __init__(self, draw, float64=True):
        self.draw, self.has_float64 = draw, float64
        self.scope = {"np": np, "numbers": numbers}
        self.arguments = {}  # name: the expression that makes it
        self.inputs = []
        self.values = []
        self.lines = []
        self.mutates = False
        # With a 16-bit float anywhere, functions and divisions may be approximate.
        self.has_halves = self.chance(2)

    def finish(self):
        computed = [value for value in self.values if value not in self.inputs]
        results = [value for value in computed if not value.is_used]
        if not results or self.chance(4):
            results.append(self.pick(self.values))
        returned = ", ".join(value.name for value in results)
        source = SCRIPT.format(
            numbers=inspect.getsource(numbers),
            names=", ".join(self.arguments),
            body="\n    ".join([*self.lines, f"return [{returned}]"]),
            arguments="\n        ".join(f"{text}," for text in self.arguments.values()),
        )
        after = [value.estimate for value in self.inputs]
        return Program(source, [value.estimate for value in results], after, self.mutates)

    # Choices

    def pick(self, options):
        options = list(options)
        require(options)
        return options[self.integer(0, len(options) - 1)]

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def chance(self, one_in):
        return self.integer(1, one_in) == one_in

    def length(self, most):
        if self.chance(40):
            return 0
        return self.pick(n for n in LENGTHS if n <= max(most, 1))

    def shape(self):
        sizes = []
        for _ in range(self.pick([2, 1, 3, 2, 3, 4, 2, 0])):
            sizes.append(self.length(MOST_ELEMENTS // max(math.prod(sizes), 1)))
        return tuple(self.draw(st.permutations(sizes)))

    def dtype(self):
        names = ["float32", "float16", "bfloat16"] * 3 + [dtype.name for dtype in SHORT_NAMES]
        return self.pick(n for n in names if self.allows(np.dtype(n)))

    def allows(self, dtype):
        return self.has_halves if is_half(dtype) else self.has_float64 or dtype != np.float64

    def axis(self, x):
        require(x.ndim)
        return self.integer(-x.ndim, x.ndim - 1)

    def axes(self, x):
        """An `axis` argument for a reduction."""
        if not x.ndim or self.chance(6):
            return None
        if self.chance(3):
            return tuple(axis for axis in range(x.ndim) if self.chance(2))
        return self.axis(x)

    def slices(self, shape):
        def one(n):
            if self.chance(2):
                return ":"
            start, stop = self.integer(0, n // 2), n - self.integer(0, n // 2)
            return self.pick([f"{start}:{stop}", f"{start}::2", "::-1", f"{stop}::-3", "1:"])

        return ", ".join(map(one, shape)) or "..."

    # Operands

    def value(self, where=lambda value: True):
        """Mostly the newest value, so that lines form chains."""
        candidates = [value for value in reversed(self.values) if where(value)]
        return self.pick(candidates if self.chance(3) else candidates[:1])

    def exact_value(self):
        return self.value(lambda value: value.estimate.is_exact)

    def new_input(self, shape, dtype=None):
        """An argument in some layout: offset, permuted, stepped, reversed or broadcast."""
        require(math.prod(shape) <= MOST_ELEMENTS)
        order, steps, offset = range(len(shape)), [1] * len(shape), 0
        if self.chance(2):
            order = self.draw(st.permutations(order))
            steps = [self.pick([1, 1, 1, 1, -1, 2, 0]) for _ in shape]
            offset = self.pick([0, 1, 2, 3])
        stored = [n * abs(step) if step else 1 for n, step in zip(shape, steps, strict=True)]
        count = offset + math.prod(stored)

        seed, extreme = len(self.arguments), self.chance(6)
        text = f"numbers({seed}, {count}, '{dtype or self.dtype()}', extreme={extreme})"
        text += f"[{offset}:]" if offset else ""
        text += f".reshape({tuple(stored[axis] for axis in order)})"
        if list(order) != sorted(order):
            text += f".transpose({np.argsort(order).tolist()})"
        if set(steps) - {0, 1}:
            text += "[" + ", ".join(f"::{step or 1}" for step in steps) + "]"
        if 0 in steps:
            text = f"np.broadcast_to({text}, {shape})"

        name = self.argument("x", text)
        value = Value(name, estimates.exactly(self.scope[name]))
        self.inputs.append(value)
        self.values.insert(0, value)
        return value

    def argument(self, prefix, text):
        name = f"{prefix}{len(self.arguments)}"
        self.arguments[name] = text
        self.scope[name] = eval(text, self.scope)
        return name

    def partner(self, x):
        """Something that broadcasts with `x`: a value, or the text of a Python scalar."""
        kind = self.pick(["old", "new", "literal", "old", "new", "scalar"])
        if kind == "literal":
            return self.pick(["2", "3", "1", "0", "0.5", "(-1)", "(-1.25)"])
        if kind == "scalar":
            return self.argument("s", self.pick(["0.5", "-2.0", "3.0"]))
        others = [v for v in reversed(self.values) if v is not x and _broadcast(v.shape, x.shape)]
        if kind == "old" and others:
            return self.pick(others)
        shape = tuple(1 if self.chance(4) else n for n in x.shape)
        shape = shape[self.integer(0, x.ndim) :] if self.chance(3) else shape
        return self.new_input(shape, None if self.chance(4) else x.dtype.name)

    def operands(self, template, x):
        if "{1}" not in template:
            return [x]
        pair = [x, self.partner(x)]
        return pair[::-1] if self.chance(3) else pair

    def floating(self, x):
        return x if is_float(x.dtype) else self.emit(estimates.cast, "{0}.astype('float32')", x)

    def without_negative_zero(self, x):
        if isinstance(x, Value) and is_float(x.dtype) and (x.estimate.wide == 0).any():
            return self.emit(estimates.pointwise, "{0} + 0", x)
        return x

    # Writing lines

    def emit(self, rule, template, *operands, **options):
        """Add a line, and estimate its value by `rule`. Operands given as text are constants."""
        values = [x for x in operands if isinstance(x, Value)]
        parameters = [f"_{position}" for position in range(len(values))]
        unused = iter(parameters)
        holes = [next(unused) if isinstance(x, Value) else x for x in operands]
        fn = eval(f"lambda {', '.join(parameters)}: {template.format(*holes)}", self.scope)

        estimate = rule(fn, *(value.estimate for value in values), **options)
        require(estimate.array.size <= 4 * MOST_ELEMENTS and estimate.array.ndim <= 5)
        require(self.allows(estimate.array.dtype))

        value = Value(f"v{len(self.lines)}", estimate)
        self.lines.append(f"{value.name} = {template.format(*map(str, operands))}")
        self.scope[value.name] = estimate.array
        self.values.append(value)
        return value

    def calculate(self, template, *operands):
        return self.emit(estimates.pointwise, template, *operands)

    def call(self, template, *operands):
        options = {"ulps": FUNCTION_ERROR, "approximate": self.has_halves}
        return self.emit(estimates.pointwise, template, *operands, **options)

    def divide(self, a, b):
        if not isinstance(b, Value):
            return self.call("{0} / {1}", a, b)
        b = self.without_negative_zero(b)
        return self.emit(estimates.quotient, "{0} / {1}", a, b, approximate=self.has_halves)

    def reduce(self, op, x, axis, keepdims):
        template = f"{{0}}.{op}(axis={axis}, keepdims={keepdims})"
        terms = _terms(x, axis)
        inexact = {"terms": terms, "approximate": self.has_halves}
        match op:
            case "sum":
                return self.emit(estimates.total, template, x, terms=terms)
            case "mean":
                return self.emit(estimates.total, template, x, ulps=2, **inexact)
            case "max" | "min":
                return self.emit(estimates.extreme, template, x)
            case "var" | "std":
                power = 2 if op == "var" else 1
                return self.emit(estimates.deviation, template, x, power=power, **inexact)
            case "norm":
                template = f"np.linalg.norm({{0}}, axis={axis}, keepdims={keepdims})"
                return self.emit(estimates.deviation, template, x, power=1, **inexact)
        return self.emit(estimates.discrete, template, x)


def _terms(x, axis):
    return x.size if axis is None else math.prod(np.take(x.shape, np.array(axis, int)).flat)


def _broadcast(a, b):
    try:
        return math.prod(np.broadcast_shapes(a, b)) <= MOST_ELEMENTS
    except ValueError:
        return False


def _all_exact(operands):
    return all(x.estimate.is_exact for x in operands if isinstance(x, Value))


# Steps. Each adds a line or a few.


def arithmetic(b):
    template = b.pick(ARITHMETIC)
    b.calculate(template, *b.operands(template, b.value()))


def division(b):
    b.divide(*b.operands("{0} / {1}", b.value()))


def function(b):
    template = b.pick(SMOOTH_FUNCTIONS + OTHER_FUNCTIONS)
    is_smooth = template in SMOOTH_FUNCTIONS
    operands = b.operands(template, b.value() if is_smooth else b.exact_value())
    require(is_smooth or _all_exact(operands))
    b.call(template, *operands)


def jump(b):
    template = b.pick(JUMPS)
    operands = b.operands(template, b.exact_value())
    require(_all_exact(operands))
    b.calculate(template, *operands)


def signed(b):
    template = b.pick(SIGNED_JUMPS + SIGNED_FUNCTIONS)
    operands = [b.without_negative_zero(x) for x in b.operands(template, b.exact_value())]
    require(_all_exact(operands))
    require(all(x.estimate.is_finite for x in operands if isinstance(x, Value)))
    write = b.calculate if template in SIGNED_JUMPS else b.call
    write(template, *operands)


def cast(b):
    b.emit(estimates.cast, f"{{0}}.astype('{b.dtype()}')", b.value())


def where(b):
    x = b.value()
    source = b.value(lambda v: v.estimate.is_exact and _broadcast(v.shape, x.shape))
    condition = b.calculate("{0} > 0", source)
    b.emit(estimates.moved, f"np.where({condition}, {{0}}, {{1}})", x, b.partner(x))


def constant(b):
    x = b.value()
    ramp = f"np.arange({x.shape[-1] if x.ndim else 3}, like={{0}})"
    filled = ["np.zeros_like({0})", "np.ones_like({0})", "np.full_like({0}, 3)"]
    require(isinstance(x.estimate.array, np.ndarray))
    b.emit(estimates.discrete, b.pick([ramp, *filled]), x)


def reshape(b):
    x = b.value()
    sizes, rest = [], x.size
    for _ in range(b.integer(0, 3)):
        sizes.append(b.pick(n for n in LENGTHS if rest % n == 0))
        rest //= sizes[-1]
    b.emit(estimates.moved, f"{{0}}.reshape({b.draw(st.permutations([*sizes, rest]))})", x)


def transpose(b):
    x = b.value()
    templates = [
        f"{{0}}.transpose({b.draw(st.permutations(range(x.ndim)))})",
        f"np.swapaxes({{0}}, {b.axis(x)}, {b.axis(x)})",
        f"np.moveaxis({{0}}, {b.axis(x)}, {b.axis(x)})",
        "{0}.T",
    ]
    b.emit(estimates.moved, b.pick(templates), x)


def slicing(b):
    x = b.value()
    index = b.pick([b.slices(x.shape)] * 4 + ["-1", "..., 0", "None", ":, None"])
    b.emit(estimates.moved, f"{{0}}[{index}]", x)


def rearrange(b):
    x = b.value()
    axis, n = b.axis(x), b.integer(1, 3)
    grown = (n, *(3 if length == 1 else length for length in x.shape))
    templates = [
        f"np.roll({{0}}, {b.integer(-9, 9)}, axis={b.pick([axis, None])})",
        f"np.flip({{0}}, {axis})",
        f"np.broadcast_to({{0}}, {grown})",
        f"np.repeat({{0}}, {n}, axis={axis})",
        f"np.tile({{0}}, ({n}, 2))",
        f"np.split({{0}}, 2, axis={axis})[{n % 2}]",
        f"np.expand_dims({{0}}, {axis})",
        "np.squeeze({0})",
        f"np.tril({{0}}, {n - 2})",
        f"np.triu({{0}}, {n - 2})",
    ]
    b.emit(estimates.moved, b.pick(templates), x)


def pad(b):
    x = b.value(lambda value: value.ndim)
    widths = [(b.pick([0, 1, 3]), b.pick([0, 2, 5])) for _ in x.shape]
    how = b.pick(["'constant'", "constant_values=3", "'edge'", "'reflect'", "'wrap'"])
    b.emit(estimates.moved, f"np.pad({{0}}, {widths}, {how})", x)


def shift(b):
    """A read that starts early or late, beside a result that reads the same array in place."""
    x = b.value(lambda value: value.ndim)
    axis, n = b.axis(x) % x.ndim, b.pick([1, 1, 2, 4])
    part, ends = b.pick([(f":-{n}", (n, 0)), (f"{n}:", (0, n))])
    widths = [ends if k == axis else (0, 0) for k in range(x.ndim)]
    shifted = b.emit(estimates.moved, f"np.pad({{0}}[{':, ' * axis}{part}], {widths})", x)
    b.calculate("{0} + 1", shifted)
    b.calculate("{0} * 2", x)


def window(b):
    x = b.value(lambda value: value.ndim)
    view = f"np.lib.stride_tricks.sliding_window_view({{0}}, {b.integer(1, 4)}, {b.axis(x)})"
    b.emit(estimates.moved, view, x)


def join(b):
    x = b.value()
    axis = b.axis(x)
    if b.chance(3):
        other = b.value(lambda value: value.shape == x.shape)
        b.emit(estimates.moved, f"np.stack([{{0}}, {{1}}], axis={axis})", x, other)
        return
    shape = list(x.shape)
    shape[axis] = b.length(33)
    other = b.new_input(tuple(shape), None if b.chance(4) else x.dtype.name)
    parts = b.pick(["{0}, {1}", "{1}, {0}", "{0}, {1}, {0}"])
    b.emit(estimates.moved, f"np.concatenate([{parts}], axis={axis})", x, other)


def gather(b):
    x = b.value(lambda value: value.ndim and value.size)
    axis = b.axis(x) % x.ndim

    def indices(shape, axis):
        raw = b.new_input(shape, b.pick(["int64", "int32"]))
        n = x.shape[axis]
        return b.calculate(f"{{0}} * 37 % {2 * n} - {n}", raw)

    shape = (b.length(33),) * b.pick([1, 1, 2, 0])
    match b.pick(["take", "index", "along", "pairs"]):
        case "take":
            template = f"np.take({{0}}, {indices(shape, axis)}, axis={axis})"
        case "index":
            template = f"{{0}}[{':, ' * axis}{indices(shape, axis)}]"
        case "along":
            shape = (*x.shape[:axis], b.length(8), *x.shape[axis + 1 :])
            template = f"np.take_along_axis({{0}}, {indices(shape, axis)}, axis={axis})"
        case "pairs":
            require(x.ndim > 1)
            template = f"{{0}}[{indices(shape, 0)}, ..., {indices(shape, -1)}]"
    b.emit(estimates.moved, template, x)


def factors(b):
    """A value whose products are exact."""
    x = b.exact_value()
    return b.calculate("np.sign({0})", x) if is_float(x.dtype) else x


def reduction(b):
    ops = "sum sum sum max min mean argmax argmin var std any all prod norm"
    op = b.pick(ops.split())
    if op == "prod":
        x = factors(b)
    else:
        x = b.exact_value() if op in ("argmax", "argmin", "any", "all") else b.value()
    axis = b.axis(x) if op in ("argmax", "argmin", "norm") and not b.chance(5) else b.axes(x)
    require(op != "norm" or isinstance(axis, int))
    b.reduce(op, x, axis, keepdims=b.chance(2))


def scan(b):
    if b.chance(4):
        x = factors(b)
        b.emit(estimates.discrete, f"np.cumprod({{0}}, axis={b.axis(x)})", x)
        return
    x = b.value()
    axis = None if b.chance(6) else b.axis(x)
    terms = x.size if axis is None else x.shape[axis]
    b.emit(estimates.total, f"np.cumsum({{0}}, axis={axis})", x, terms=terms)


def by_another_ufunc(b):
    x = b.exact_value()
    name = b.pick(ROUNDING + ON_ANY_DTYPE + ([] if is_float(x.dtype) else ON_INTEGERS))
    if b.chance(3):
        axis = b.axis(x)
        template = f"np.{name}.accumulate({{0}}, axis={axis})"
    else:
        axis = b.axes(x)
        template = f"np.{name}.reduce({{0}}, axis={axis}, keepdims={b.chance(2)})"
    if name in ROUNDING:
        b.emit(estimates.soft_maximum, template, x, terms=_terms(x, axis))
    else:
        b.emit(estimates.discrete, template, x)


def use_a_reduction(b):
    """The shape of every norm, in exact arithmetic."""
    x = b.value()
    for _ in range(b.integer(1, 2)):
        folded = b.reduce(b.pick(["sum", "max", "min"]), x, b.axes(x), keepdims=True)
        x = b.calculate(b.pick(["{0} - {1}", "np.maximum({0}, {1}) + {0}"]), x, folded)


def softmax(b):
    x = b.floating(b.value())
    axis = b.axes(x)
    shifted = b.calculate("{0} - {1}", x, b.reduce("max", x, axis, keepdims=True))
    weights = b.call("np.exp({0})", shifted)
    b.divide(weights, b.reduce("sum", weights, axis, keepdims=True))


def layer_norm(b):
    x = b.floating(b.value())
    axis = b.axes(x)
    centred = b.calculate("{0} - {1}", x, b.reduce("mean", x, axis, keepdims=True))
    if b.chance(2):
        variance = b.reduce("var", x, axis, keepdims=True)
    else:
        variance = b.reduce("mean", b.calculate("{0} * {0}", centred), axis, keepdims=True)
    normed = b.divide(centred, b.calculate("np.sqrt({0})", b.calculate("{0} + 1", variance)))
    b.calculate("{0} * {1}", normed, b.partner(normed))


def rows_and_columns(b):
    """As in a norm's backward pass."""
    x = b.value(lambda value: value.ndim > 1)
    terms = b.calculate("{0} * {1}", x, b.partner(x))
    b.reduce("sum", terms, tuple(range(terms.ndim - 1)), keepdims=False)
    b.calculate("{0} - {1}", x, b.reduce("sum", terms, -1, keepdims=True))


def matmul(b):
    x = b.value(lambda value: value.ndim)
    depth = x.shape[-1]
    width = b.length(MOST_ELEMENTS * max(depth, 1) // max(x.size, depth**2, 1))
    if x.ndim > 1 and x.shape[-2] <= 128 and b.chance(5):
        other = b.emit(estimates.moved, "np.swapaxes({0}, -1, -2)", x)
    else:
        shapes = [(depth, width), (*x.shape[:-2], depth, width), (depth, width), (depth,)]
        other = b.new_input(b.pick(shapes), None if b.chance(6) else x.dtype.name)
    templates = ["{0} @ {1}"] * 4
    if other.ndim == 2:
        templates += ["np.dot({0}, {1})", "np.tensordot({0}, {1}, 1)"]
        templates += ["np.einsum('...k,kn->...n', {0}, {1})"]
    b.emit(estimates.product, b.pick(templates), x, other)


def mutation(b):
    """Changes an argument or a temporary, and with it all its views."""

    def is_writable(value):
        array = value.estimate.array
        return value.ndim and array.flags.writeable and value.estimate.is_exact

    target = b.pick(filter(is_writable, b.values))
    index = b.slices(target.shape)
    region = b.emit(estimates.moved, f"{{0}}[{index}]", target)
    other = b.partner(region)
    total = b.calculate("{0} + {1}", region, other)
    require(total.estimate.is_exact and (total.shape, total.dtype) == (region.shape, region.dtype))
    statements = [
        f"{target.name}[{index}] = {total.name}",
        f"{target.name}[{index}] += {other}",
        f"{region.name} += {other}",
        f"np.add({region.name}, {other}, out={region.name})",
    ]
    b.lines.append(b.pick(statements))
    exec(b.lines[-1], b.scope)
    b.mutates = True
    b.calculate("{0} * 2", target)


POINTWISE = [arithmetic, arithmetic, jump, jump, function, cast, where, division, signed, constant]
VIEWS = [reshape, transpose, slicing, rearrange, rearrange, pad, join, gather]
REDUCTIONS = [reduction, reduction, reduction, scan, by_another_ufunc]
NORMS = [use_a_reduction, use_a_reduction, softmax, layer_norm, rows_and_columns]
GLUE = [arithmetic, arithmetic, cast, reshape, transpose, slicing]

THEMES = {
    "pointwise": POINTWISE,
    "views": VIEWS * 2 + GLUE,
    "shifts": [shift, shift, window, mutation, reduction, use_a_reduction, slicing, transpose],
    "reductions": REDUCTIONS * 3 + GLUE + [pad, join],
    "norms": NORMS * 2 + GLUE + [pad, gather],
    "matmuls": [matmul] * 6 + GLUE + [function, join, reduction],
    "mutation": [mutation] * 4 + GLUE + [reduction],
    "everything": POINTWISE + VIEWS + REDUCTIONS + NORMS + [matmul, matmul, mutation],
}


@st.composite
def programs(draw, theme, float64=True):
    builder = Builder(draw, float64)
    with quietly():
        builder.new_input(builder.shape())
        for _ in range(builder.integer(2, 8)):
            with suppress(Unsuitable):
                builder.pick(THEMES[theme])(builder)
    return builder.finish()
