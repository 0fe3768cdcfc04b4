"""The demo, the example and the benchmarks' bookkeeping."""

import numpy as np
import pytest

import refuse
from examples import transformer_block
from refuse.cli.commands import main
from tests.support import assert_same


def test_demo_checks_its_result_and_prints_the_speed_up(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "matches NumPy" in printed
    assert "times as fast" in printed


def test_transformer_block_matches_numpy(device):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((10, 48), np.float32)
    weights = transformer_block.random_weights(rng, width=48)
    actual = refuse.jit(transformer_block.block, device=device)(x, weights)
    assert_same(actual, transformer_block.block(x, weights), atol=1e-5)


def test_clock_skips_first_calls_and_bursts_with_lost_events():
    pytest.importorskip("torch")
    from benchmarks.clock import COUNTED_CALLS, MARKER, Event, split_at_markers, summarise

    marker = Event(MARKER, 1)
    cold, warm = [Event("a", 90), Event("b", 9)], [Event("a", 30), Event("b", 3)]
    burst = cold + warm * COUNTED_CALLS
    events = [Event("idle", 5), marker, *burst, marker, *burst[:-1], marker, Event("idle", 5)]
    timing = summarise(split_at_markers(events))
    assert (timing.microseconds, timing.launches) == (pytest.approx(33), 2)
