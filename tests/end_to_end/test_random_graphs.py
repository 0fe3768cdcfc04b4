"""Random programs give NumPy's results. A failure prints a script that shows it."""

import numpy as np
import pytest
from hypothesis import Phase, given, note, reject, settings

import refuse
from refuse.api import Jitted
from refuse.errors import UnsupportedError
from refuse.kernel import TINY
from tests.support import examples
from tests.support.programs import THEMES, programs, quietly

# With the tiny target, small arrays take the paths that are meant for huge ones.
BACK_ENDS = [
    pytest.param("sim", False, 30, id="sim"),
    pytest.param("sim", True, 30, id="sim-tiny"),
    pytest.param("cpu", False, 20, id="cpu"),
    pytest.param("cuda", False, 30, id="cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", True, 30, id="cuda-tiny", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.parametrize(("device", "tiny", "count"), BACK_ENDS)
def test_random_program_matches_numpy(theme, device, tiny, count):
    # After a fault a GPU fails whatever comes next, which would mislead the shrinker.
    phases = [Phase.generate] if device == "cuda" else [Phase.generate, Phase.shrink]

    @settings(max_examples=examples(count), phases=phases)
    @given(programs(theme))
    def run(program):
        note(script(program, device, tiny))
        fn, args = program.load()
        jitted = Jitted(fn, device=device, target=TINY) if tiny else refuse.jit(fn, device=device)
        jitted = jitted.force(shared_launches=shares(program))
        with quietly():
            try:
                results = jitted(*args)
            except UnsupportedError:
                if not program.mutates:
                    raise
                reject()  # a mutation may be refused, as long as it never silently differs
            assert_within("result", results, program.results)
            arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
            assert_within("array argument", arrays, program.arguments_after)

    run()


def shares(program):
    return len(program.source) % 2 == 1


def script(program, device, tiny):
    jit = f"refuse.jit(fn, device={device!r})"
    if tiny:
        jit = f"refuse.api.Jitted(fn, device={device!r}, target=refuse.kernel.TINY)"
    jit += f".force(shared_launches={shares(program)})"
    calls = ['print("NumPy", fn(*arguments()))', f'print("refuse", {jit}(*arguments()))']
    return "\n".join([program.source, "", *calls])


def assert_within(label, arrays, estimates):
    assert len(arrays) == len(estimates)
    for position, (array, estimate) in enumerate(zip(arrays, estimates, strict=True)):
        actual, expected = np.asarray(array), np.asarray(estimate.array)
        which = f"{label} {position}"
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), which
        misses = np.argwhere(estimate.misses(actual))
        if len(misses):
            at = tuple(misses[0].tolist())
            raise AssertionError(
                f"{which} is wrong in {len(misses)} of {actual.size} places: at {at} it is "
                f"{actual[at]}, not {expected[at]} ± {estimate.error[at]:.2g}"
            )
