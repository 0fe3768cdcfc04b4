"""Philox and the distributions that are drawn from it, evaluated in NumPy."""

import numpy as np
import pytest

from refuse import ir
from refuse.dtypes import BF16, F32, F64, I32, U32, U64, widened
from refuse.errors import DTypeError, ShapeError
from refuse.graph import interpret, random
from refuse.ops import compute


def drawn(distribution, first, second, shape=(20_000,), seed=7, offset=0, dtype=F32):
    parameters = [ir.constant(x, widened(dtype)) for x in (first, second)]
    state = [ir.constant(n, U64) for n in (seed, offset)]
    (values,) = interpret.evaluate([distribution(*parameters, shape, *state, dtype)], {})
    assert (values.shape, values.dtype) == (shape, dtype)
    return values.astype(F64)


def test_philox_gives_its_published_answer():
    positions = np.arange(4, dtype=U64) + 4 * 0x0370734413198A2E
    seed, offset = np.array([[0x299F31D0A4093822], [0x85A308D3243F6A88]], U64)
    assert compute("philox", [positions, seed, offset], U32).tolist() == [
        0xD16CFE09,
        0x94FDCCEB,
        0x5001E420,
        0x24126EA1,
    ]


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_uniform_numbers_fill_a_half_open_range(dtype):
    x = drawn(random.uniform, -1, 3, dtype=dtype)
    assert x.min() >= -1 and x.max() < 3
    assert np.histogram(x, 8, (-1, 3))[0] == pytest.approx([2500] * 8, abs=200)


def test_uniform_doubles_have_more_bits_than_floats():
    x = drawn(random.uniform, 0, 1, dtype=F64)
    assert np.mean(x == x.astype(F32)) < 0.01


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_normal_numbers_have_their_moments_and_tails(dtype):
    x = drawn(random.normal, 2, 3, dtype=dtype)
    assert (x.mean(), x.std()) == pytest.approx((2, 3), abs=0.08)
    assert np.mean(abs(x - 2) > 6) == pytest.approx(0.0455, abs=0.006)


def test_a_number_depends_on_its_seed_its_offset_and_its_position_alone():
    x = drawn(random.uniform, 0, 1, (600,))
    assert np.array_equal(drawn(random.uniform, 0, 1, (20, 15)).ravel(), x[:300])
    for state in ({"seed": 8}, {"seed": 7 + 2**32}, {"offset": 1}, {"offset": 2**32}):
        assert not np.any(drawn(random.uniform, 0, 1, (600,), **state) == x)


def test_integers_and_negative_sizes_are_refused():
    with pytest.raises(DTypeError, match="must be floats"):
        drawn(random.uniform, 0, 1, dtype=I32)
    with pytest.raises(ShapeError, match="negative size"):
        drawn(random.normal, 0, 1, (-1,))
