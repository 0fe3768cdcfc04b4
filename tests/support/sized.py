"""Random programs over two Dims, whose shapes change on the way and whose values stay near 1."""

import logging
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from refuse import Dim, Spec, nn
from refuse.jitting.variants import is_a_bug
from tests.support import as_tuple, widen

# Each makes a matrix of the matrix `x`, which has `r` rows and `c` columns.
STEPS = [
    "np.tanh(x * x - 0.5)",
    "x.T",
    "x[::-1]",
    "x[:, ::2]",
    "x[: (r + 1) // 2]",
    "x[-3:]",
    "np.concatenate([x, x * 0.5], {axis})",
    "np.concatenate([x[:1], x], 0)",
    "np.pad(x, ((1, 0), (0, {k})))",
    "np.pad(x, ((0, 0), (0, -c % 4)))",
    "np.roll(x, {k}, {axis})",
    "np.repeat(x, 2, {axis})",
    "np.tril(x)",
    "np.stack([x, -x], 2).reshape(r, -1)",
    "x.reshape(c, r)",
    "x.reshape(1, -1)",
    "x + x[0] * 0.5",
    "x * x[:, -1:]",
    "x / c + 1 / r",
    "x * c**-0.5",
    "np.where(np.arange(r, like=x)[:, None] % 3 < np.arange(c, like=x), x, x * 0.5)",
    "x[np.arange(r, like=x) * {k} % r]",
    "x - x.mean({axis}, keepdims=True)",
    "x + x.var({axis}, keepdims=True)",
    "x - x.max({axis}, keepdims=True)",
    "nn.softmax(x, {axis})",
    "nn.rms_norm(x, (c,), eps=0.1)",
    "nn.layer_norm(x, (c,), eps=0.1)",
    "x.cumsum({axis}) / x.shape[{axis}]",
    "x.T @ x / r",
    "x[:8] @ x.T / c",
    "x * 2 if r > 20 else x - 1",
    "written(x, (slice({k}, None), slice(None, None, 2)))",
    "written(x, -1)",
]
RESULTS = [
    "x * 2",
    "x.mean({axis})",
    "x.max({axis})",
    "x.mean()",
    "x.T.copy()",
    "x.ravel()[::-1]",
    "x[r // 2]",
    "r * c + 1",
]
DIMS = Dim("rows", max=300), Dim("cols", max=300)
SIZES = [1, 2, 3, 4, 7, 8, 16, 17, 31, 32, 33, 40, 64, 65, 100, 128, 129, 200, 256, 300]


def written(x, key):
    x = x * 1
    x[key] += 1
    return x


@dataclass(frozen=True)
class SizedProgram:
    lines: tuple[str, ...]
    dtype: str

    def function(self):
        scope = {"np": np, "nn": nn, "written": written, "__name__": "program"}
        body = [each for line in self.lines for each in ("r, c = x.shape", line)]
        exec("\n    ".join(["def fn(x):", *body]), scope)
        return scope["fn"]

    def spec(self, shape=DIMS):
        return Spec(shape, self.dtype)

    def check(self, compiled, shape):
        x = np.random.default_rng(shape).uniform(-1, 1, shape).astype(self.dtype)
        fn, error = self.function(), 2e-2 if self.dtype == "float16" else 2e-5
        results = zip(as_tuple(compiled(x)), fn(x), fn(widen(x)), strict=True)
        for actual, like, exact in results:
            assert (type(actual), np.shape(actual)) == (type(like), np.shape(like))
            assert np.asarray(actual).dtype == np.asarray(like).dtype
            scale = max(np.abs(exact).max(), 1e-3 if self.dtype == "float32" else 0.1)
            scale = max(scale, 1) if any(" - " in x or "mean" in x for x in self.lines) else scale
            np.testing.assert_allclose(actual, exact, 0, error * scale, err_msg=f"at {shape}")


def sized_program(pick):
    """`pick` chooses one of some options."""

    def filled(templates):
        return pick(templates).format(k=pick([1, 2, 5]), axis=pick([0, 1]))

    steps = [filled(STEPS) for _ in range(pick([1, 2, 3, 4]))]
    if "x.reshape(1, -1)" in steps:  # whose product with itself would be huge
        steps = [step for step in steps if "@" not in step]
    results = [filled(RESULTS) for _ in range(pick([1, 2]))]
    lines = *(f"x = {step}" for step in steps), f"return {', '.join(results)},"
    return SizedProgram(lines, pick(["float32", "float32", "float16"]))


@st.composite
def sized_programs(draw):
    return sized_program(lambda options: draw(st.sampled_from(options)))


class NoHiddenBugs(logging.Handler):
    """`jit` falls back to fixed sizes after any error, which would hide those that are ours."""

    def emit(self, record):
        if record.exc_info and is_a_bug(record.exc_info[1]):
            raise record.exc_info[1]


def install():
    logger = logging.getLogger("refuse")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(NoHiddenBugs())
