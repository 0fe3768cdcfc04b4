"""The benchmarks' bookkeeping."""

import pytest


def test_clock_skips_first_calls_and_bursts_with_lost_events():
    pytest.importorskip("torch")
    from benchmarks.clock import COUNTED_CALLS, MARKER, Event, split_at_markers, summarise

    marker = Event(MARKER, 1)
    cold, warm = [Event("a", 90), Event("b", 9)], [Event("a", 30), Event("b", 3)]
    burst = cold + warm * COUNTED_CALLS
    events = [Event("idle", 5), marker, *burst, marker, *burst[:-1], marker, Event("idle", 5)]
    timing = summarise(split_at_markers(events))
    assert (timing.microseconds, timing.launches) == (pytest.approx(33), 2)
