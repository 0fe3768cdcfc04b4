"""The simulator finds what would hang a `wgmma` kernel, or race in it. Each test breaks one."""

import numpy as np
import pytest

from refuse.api import Jitted
from refuse.dtypes import F16
from refuse.errors import SimulationError
from refuse.kernel import TINY, signals, tensor
from refuse.kernel.builder import Builder
from tests.support import forget_kernels
from tests.support.chains import CHAINS, Sizes


def without(kind, **fields):
    def change(statement):
        if isinstance(statement, kind) and all(getattr(statement, k) == fields[k] for k in fields):
            return []
        return [statement]

    return change


def twice(kind):
    return lambda statement: [statement] * (2 if isinstance(statement, kind) else 1)


def waiting_for_less(statement):
    if isinstance(statement, tensor.AwaitProducts):
        statement.pending += 1
    return [statement]


def releasing_early(statement):
    is_product = isinstance(statement, tensor.Wgmma)
    return [statement, tensor.Release(statement.b.ring)] if is_product else [statement]


FAULTS = {
    "never released": (without(tensor.Release), "the producer waits for a stage"),
    "never filled": (without(tensor.Fill), "a stage that is never filled"),
    "never acquired": (without(tensor.Acquire), "reads a stage that is not held"),
    "never awaited": (without(tensor.AwaitProducts), "released while a product still reads it"),
    "released twice": (twice(tensor.Release), "released that is not held"),
    "released early": (releasing_early, "released while a product still reads it"),
    "awaited too little": (waiting_for_less, "while a product still needs them"),
    "a token that is kept": (without(tensor.Turn, take=False), "taken and passed in turn"),
    "filled twice": (twice(tensor.Fill), "deadlock|still at work"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_broken_pipeline_is_reported(name, monkeypatch):
    (change, message), emit, case = FAULTS[name], Builder.emit, CHAINS["plain"]
    monkeypatch.setattr(Builder, "emit", lambda b, each: [emit(b, x) for x in change(each)])
    jitted = Jitted(case.function, "sim", TINY, {"tile": "128x64 overlapped", "stages": 2})
    with pytest.raises(SimulationError, match=message), np.errstate(all="ignore"):
        jitted(*case.arguments(Sizes(2, 128, 320, 32), F16))
    forget_kernels()


@pytest.mark.parametrize(
    "change, message",
    [(without(signals.Send), "no earlier block has sent"), (twice(signals.Send), "sent twice")],
)
def test_a_broken_look_back_is_reported(change, message, monkeypatch):
    emit = Builder.emit
    monkeypatch.setattr(Builder, "emit", lambda b, each: [emit(b, x) for x in change(each)])
    with pytest.raises(SimulationError, match=message):
        Jitted(np.cumsum, "sim", TINY)(np.ones(20000, np.float32))
    forget_kernels()
