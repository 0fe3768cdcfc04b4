"""The benchmarks' bookkeeping."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest

import refuse
from benchmarks import measure
from benchmarks.cases import Case, Jumps, Operand
from benchmarks.gpt.__main__ import CONFIGS
from benchmarks.gradients.workloads import cases_of, zipf_case
from benchmarks.results import Result
from examples import train_gpt


def test_clock_skips_first_calls_and_bursts_with_lost_events():
    pytest.importorskip("torch")
    from benchmarks.clock import COUNTED_CALLS, MARKER, Event, split_at_markers, summarise

    marker = Event(MARKER, 1)
    cold, warm = [Event("a", 90), Event("b", 9)], [Event("a", 30), Event("b", 3)]
    burst = cold + warm * COUNTED_CALLS
    events = [Event("idle", 5), marker, *burst, marker, *burst[:-1], marker, Event("idle", 5)]
    timing = summarise(split_at_markers(events))
    assert (timing.microseconds, timing.launches) == (pytest.approx(33), 2)


def test_only_a_few_small_jumps_are_excused():
    jumps = Jumps(share=0.002, step=1)
    assert jumps.excuse(np.ones(2), 1000)
    assert not jumps.excuse(np.ones(3), 1000)
    assert not jumps.excuse(np.array([2]), 1000)
    assert not jumps.excuse(np.array([np.nan]), 1000)


def test_a_batch_is_limited_in_cases_and_in_bytes():
    def lengths(*sizes):
        cases = [Case("abs", abs, (Operand((size,), "uint8"),)) for size in sizes]
        return [len(batch) for batch in measure.in_batches(cases)]

    assert lengths(*[1] * (measure.BATCH + 1)) == [measure.BATCH, 1]
    assert lengths(2 * measure.BATCH_BYTES, 1, 1, measure.BATCH_BYTES) == [1, 2, 1]


def test_a_peer_that_ends_its_process_costs_only_its_cell(monkeypatch):
    def run(self, cases, names):
        if "xla" in names:
            return "died"
        return [replace(Result.of(case), microseconds=dict.fromkeys(names, 1)) for case in cases]

    monkeypatch.setattr(measure._Child, "run", run)
    cases = [Case("abs", abs, (Operand((1,), "uint8"),))] * 2
    results = measure.measure(cases, Namespace(peers=["eager", "xla"], device="cpu", json=None))
    expected = {"refuse": 1, "eager": 1}, {"xla": "died"}
    assert [(result.microseconds, result.failures) for result in results] == [expected] * 2


@pytest.mark.parametrize("case", [*cases_of("small"), zipf_case("small")], ids=lambda x: x.name)
def test_gradients_match_float64(case):
    pytest.importorskip("torch").manual_seed(0)
    from benchmarks import contest

    (result,) = contest.run_batch([replace(case, left_out=("xla",))], ["refuse", "xla"], "cpu")
    assert not result.failures
    assert set(result.microseconds) == {"refuse", "copy"}


def test_one_wrong_row_of_an_attention_gradient_is_caught():
    pytest.importorskip("torch").manual_seed(0)
    from benchmarks import contenders, contest

    case = cases_of("small")[0]
    expected = contenders.reference(case, case.tensors("cpu"))
    results = [x.bfloat16() for x in expected]
    results[2][0, 0, -1] = 0  # the last key's, which is the smallest
    with pytest.raises(contest.WrongResult, match="result 2"):
        contest._check(lambda: [x.clone() for x in results], expected, case, 1)


def test_dropout_and_the_cache_pass_their_checks():
    pytest.importorskip("torch").manual_seed(0)
    from benchmarks.gradients import beside_a_copy

    assert [result.failures for result in beside_a_copy.measure("small", "cpu")] == [{}, {}]


def test_gpt_has_the_same_loss_and_gradients_in_jax():
    pytest.importorskip("jax")
    from benchmarks.gpt import contest, jax_forms

    config, rng = CONFIGS["small"], np.random.default_rng(0)
    model = train_gpt.random_model(rng, config)
    batch = train_gpt.random_batch(rng, train_gpt.encode(train_gpt.make_text(rng, 5)), config)
    ours = refuse.value_and_grad(train_gpt.loss_of)(model, batch, config, None)
    theirs = jax_forms.loss_and_gradients(model, batch, config)
    assert max(contest.differences(ours, theirs).values()) < contest.TF32_TOLERANCE
