"""einops on traced arrays, through its NumPy back end and through the array API."""

import numpy as np
import pytest

import refuse
from refuse.errors import RefuseError
from tests import support
from tests.support.interpreter import Interpreted, check

einops = pytest.importorskip("einops")
array_api = pytest.importorskip("einops.array_api")

both = pytest.mark.parametrize("library", [einops, array_api], ids=["numpy", "array_api"])


def patterns(library):
    def fn(x):
        packed, shapes = library.pack([x, x[:, 0], x * 2], "b * c")
        return (
            library.rearrange(x, "b n (h d) -> (b h) n d", h=2),
            library.rearrange([x, -x], "two b ... -> b ... two"),
            library.reduce(x, "b n (c 2) -> c b", "max"),
            library.reduce(x, "b n c -> b () c", "mean"),
            library.repeat(x[:, 0], "b c -> b (n 2) c", n=x.shape[1]),
            einops.einsum(x, x, "b i c, b j c -> b i j"),
            *library.unpack(packed + 1, shapes, "b * c"),
        )

    return fn


def array(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@both
def test_patterns(library):
    check(patterns(library), array(2, 3, 4))
    for how in ("min", "sum", "prod", "any", "all"):
        check(lambda x, how=how: library.reduce(x, "a b -> b", how), array(2, 3))


@both
def test_one_trace_serves_many_sizes(library, device):
    fn = patterns(library)
    jitted = refuse.jit(fn, device=device)
    for n in (37, 45, 43):
        x, traces = array(2, n, 4), refuse.cache_info().traces
        support.assert_same(jitted(x), fn(x))
    assert refuse.cache_info().traces == traces


@both
def test_a_size_that_does_not_divide_is_still_an_error(library):
    def fn(x):
        return library.rearrange(x, "(n three) -> three n", three=3)

    jitted = refuse.jit(fn, device="sim")
    for n in (30, 33, 39):
        support.assert_same(jitted(array(n)), fn(array(n)))
    with pytest.raises(einops.EinopsError, match="40"):
        jitted(array(40))


@both
def test_export_over_a_range(library, tmp_path):
    def fn(x):
        return library.rearrange(x, "n (h d) -> (h n) d", h=2)

    spec = refuse.Spec((refuse.Dim("n", min=2, max=9), 4), "float32")
    refuse.jit(fn).export(tmp_path / "fn.refuse", spec, arch="cpu")
    support.assert_same(refuse.load(tmp_path / "fn.refuse")(array(7, 4)), fn(array(7, 4)))


def test_an_error_names_the_line_that_called_einops():
    with pytest.raises(RefuseError, match="test_einops.py"):
        Interpreted(lambda x: einops.einsum(x, x, "i j, j k -> i k"), array(2, 3))
