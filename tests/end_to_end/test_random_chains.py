"""Random chains give NumPy's results, under a random plan. A failure prints the program."""

import contextlib
import random

import pytest

from refuse.api import Jitted
from refuse.emit_wgsl import WEBGPU
from refuse.errors import ArgumentError, DTypeError
from refuse.kernel import TINY
from refuse.kernel.target import GPUS
from refuse.passes.chains import find
from tests.support import examples
from tests.support.random_chains import random_chain
from tests.support.webgpu import is_about_float64

ON_A_GPU = [TINY, TINY, GPUS["sm_90a"], GPUS["sm_80"], GPUS["sm_75"]]
BACK_ENDS = [
    pytest.param("sim", ON_A_GPU, range(examples(10)), id="sim"),
    pytest.param("cpu", [None], range(1000, 1000 + examples(20)), id="cpu"),
    pytest.param("webgpu", [WEBGPU], range(2000, 2000 + examples(5)), marks=pytest.mark.webgpu),
    *(
        pytest.param("cuda", ON_A_GPU, range(n, n + examples(15)), marks=pytest.mark.gpu)
        for n in range(3000, 9000, 1000)
    ),
]


def with_other_choices(jitted, arguments, pick):
    """A chain if there can be one, and up to two of its decisions changed."""
    with contextlib.suppress(ArgumentError):
        plan = jitted.force(chain=True).plan(*arguments)
        jitted = jitted.force(chain=True)
        chains = [kernel for kernel in plan.kernels if kernel.scheduler.startswith("chain")]
        open_ = [decision for decision in chains[0].decisions if decision.others]
        for decision in pick.sample(open_, min(len(open_), pick.randrange(3))):
            other = jitted.force(**{decision.topic: pick.choice(decision.others)})
            other.plan(*arguments)
            jitted = other
    return jitted


@pytest.mark.parametrize(("device", "targets", "seeds"), BACK_ENDS)
def test_a_random_chain_matches_numpy(device, targets, seeds, monkeypatch):
    monkeypatch.setattr(find, "LIBRARY_BYTES", 0)
    for seed in seeds:
        program, pick = random_chain(seed), random.Random(-seed)
        jitted = Jitted(program.function, device, pick.choice(targets))
        try:
            program.check(with_other_choices(jitted, program.arguments, pick)(*program.arguments))
        except Exception as error:
            if not (isinstance(error, DTypeError) and is_about_float64(error)):
                error.add_note(f"seed {seed}:\n{program}")
                raise
