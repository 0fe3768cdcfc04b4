"""`jit(autotune=True)`. Where the winner matters, a made-up clock names it."""

import numpy as np
import pytest

import refuse
from refuse import driver, nn
from refuse.errors import OutOfMemoryError
from refuse.jitting import harness, tuning
from tests.support import assert_same, forget_kernels

X = np.random.default_rng(0).standard_normal((128, 256)).astype(np.float32)

CASES = {
    "pointwise": (lambda x, scale: np.exp(x * scale), X, 0.5),
    "transpose": (lambda x: x.T + 1, X),
    "rows": (nn.softmax, X),
    "columns": (lambda x: x.sum(0), X),
    "scan": (lambda x: x.cumsum(1), X),
    "gather": (lambda x, rows: x[rows] * 2, X, np.arange(0, 128, 3)),
    "matmul": (lambda x: nn.relu(x @ x.T), X),
}


def new_process():
    tuning._winners.entries.clear()
    forget_kernels()


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "QUIET_SECONDS", 1000)
    new_process()


@pytest.fixture
def timed(cu, monkeypatch):
    """The candidates that were timed on the stand-in. Each is faster than the one before."""
    seen = []

    def seconds(bench, work):
        with driver.Current(bench.gpu):
            work(0)
        seen.append(work)
        return 1e-3 / len(seen)

    monkeypatch.setattr(harness.Harness, "seconds", seconds)
    monkeypatch.setattr(tuning, "MOST_CANDIDATES", 2)
    return seen


def tuned(fn, device="cuda"):
    return refuse.jit(fn, device=device, autotune=True)


@pytest.mark.parametrize("case", CASES)
def test_results_are_right(device, case, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(tuning, "MOST_CANDIDATES", 2)
    fn, *args = CASES[case]
    assert_same(tuned(fn, device)(*args), fn(*args), atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_every_scheduler_offers_candidates_and_the_fastest_runs(timed, case):
    fn, *args = CASES[case]
    assert_same(tuned(fn)(*args), fn(*args), atol=1e-4)
    assert len(timed) > 1
    plans = [each.plan(*args) for each in (tuned(fn), refuse.jit(fn, device="cuda"))]
    assert "the fastest of" in plans[0].explain()
    ours, usual = ([(k.grid, k.block, k.ir) for k in plan.kernels] for plan in plans)
    assert ours != usual


def test_the_winner_is_remembered_on_disk_and_for_nearby_sizes(timed):
    def fn(x):
        return x * 2

    tuned(fn)(X[:100])
    count, before = len(timed), refuse.cache_info().compiles
    new_process()
    assert_same(tuned(fn)(X[:100]), fn(X[:100]))
    assert refuse.cache_info().compiles == before
    assert_same(tuned(fn)(X[:104]), fn(X[:104]))
    assert len(timed) == count > 1


def test_arguments_are_written_once_and_forced_choices_hold(timed):
    def increment(x):
        x += 1

    x, fused = X.copy(), tuned(increment).force(threads=64)
    fused(x)
    assert_same(x, X + 1, rtol=0)
    assert timed and fused.plan(x).kernels[0].block == (64, 1, 1)


def test_a_small_gain_changes_nothing(timed, monkeypatch):
    times = iter([1.0, 0.99, 0.995])
    monkeypatch.setattr(harness.Harness, "seconds", lambda *_: next(times))
    report = tuned(np.exp).plan(X).explain()
    assert "the fastest of" not in report
    assert next(times, None) is None


def test_without_room_for_scratch_arrays_it_runs_untuned(timed, monkeypatch):
    def no_room(*_):
        raise OutOfMemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(harness.Harness, "_allocate", no_room)
        assert_same(tuned(np.exp)(X), np.exp(X))
    assert not timed
    tuned(np.exp)(X)
    assert timed


def test_progress_is_logged_only_when_it_takes_long(timed, monkeypatch, caplog):
    tuned(np.exp)(X)
    assert not caplog.records
    monkeypatch.setattr(tuning, "QUIET_SECONDS", 0)
    tuned(np.sin)(X)
    assert "refuse: tuning sin, compiling plan 2 of 3" in caplog.messages
    assert {(x.name, x.levelname) for x in caplog.records} == {("refuse", "WARNING")}
