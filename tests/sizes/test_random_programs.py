"""Random programs over Dims give NumPy's results at sizes that were not used to plan them."""

import pytest
from hypothesis import Phase, given, settings, strategies as st

import refuse
from refuse.api import Jitted
from refuse.kernel import TINY
from refuse.sched import buckets
from tests.support import examples
from tests.support.sized import SIZES, sized_programs
from tests.support.tangles import shapes

GPU = pytest.mark.gpu


@pytest.mark.parametrize("small", [buckets.SMALL, 64], ids=["small", "as if large"])
@pytest.mark.parametrize(
    ("device", "target"),
    [("sim", None), ("sim", TINY), pytest.param("cuda", None, marks=GPU)],
    ids=["sim", "sim-tiny", "cuda"],
)
def test_variants_that_jit_grows(device, target, small, monkeypatch):
    monkeypatch.setattr(buckets, "SMALL", small)

    @settings(max_examples=examples(8), phases=[Phase.generate])
    @given(sized_programs(), st.lists(shapes(SIZES[3:-4]), min_size=2, max_size=2))
    def run(program, first):
        jitted, (rows, cols) = Jitted(program.function(), device, target), first[-1]
        for shape in *first, (rows + 8, cols), (rows, cols + 8), (rows - 1, cols - 3):
            program.check(jitted, shape)

    run()


@pytest.mark.parametrize(("arch", "count"), [("cpu", 15), pytest.param("sm_80", 6, marks=GPU)])
def test_exported_programs(arch, count, tmp_path):
    @settings(max_examples=examples(count), phases=[Phase.generate])
    @given(sized_programs(), st.lists(shapes(SIZES), min_size=8, max_size=8))
    def run(program, sizes):
        refuse.jit(program.function()).export(tmp_path / "f", program.spec(), arch=arch)
        loaded = refuse.load(tmp_path / "f")
        for shape in sizes:
            program.check(loaded, shape)

    run()
