"""Measure cases in a child process, which is replaced if it dies.

A kernel that faults leaves its process unable to use the GPU. That should cost one cell of the
table, and not the whole run.
"""

import argparse
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.results import EXPERT, PEERS, Result, save

BATCH = 12  # cases that share a profiler session, and so are in GPU memory together
# Of a batch's inputs. XLA's copies, the yardstick and one float64 reference take ten times that.
BATCH_BYTES = 5 << 30
MOST_WARMING_PROCESSES = 12  # each holds a case in GPU memory
MOST_LOST_CASES = 4  # any more, and the fault is unlikely to lie with the cases


def add_peers_option(parser: argparse.ArgumentParser, default: Sequence[str]) -> None:
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*dict.fromkeys([*PEERS, *default]), "none"],
        default=default,
        help=f"whom to compare with (default: {' '.join(default) or 'none'})",
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu is timed by the wall clock, and is only for trying things out",
    )


def contender_names(options: argparse.Namespace) -> list[str]:
    return ["refuse", *(peer for peer in (*PEERS, EXPERT) if peer in options.peers)]


def measure(
    cases: Sequence[Case], options: argparse.Namespace, warmed: Sequence[str] = ("compile",)
) -> Iterator[Result]:
    """The cases' results, in order and as they come. The JSON file is kept up to date.

    The `warmed` peers first fill their disk caches from many processes.
    """
    names = contender_names(options)
    warmed = [name for name in warmed if name in names]
    if warmed and len(cases) > BATCH:
        _warm_in_parallel(cases, warmed, options.device)
    results = []
    for result in _measure_in_batches(cases, names, options.device):
        results.append(result)
        if options.json:
            save(results, options.json)
        yield result


def in_batches(cases: Sequence[Case]) -> Iterator[list[Case]]:
    batch: list[Case] = []
    for case in cases:
        nbytes = sum(operand.nbytes for each in (*batch, case) for operand in each.operands)
        if batch and (len(batch) == BATCH or nbytes > BATCH_BYTES):
            yield batch
            batch = []
        batch.append(case)
    if batch:
        yield batch


class _Child:
    """A process that runs batches, and is replaced after any failure."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.pool = _processes(1)

    def run(self, cases: Sequence[Case], names: list[str]) -> list[Result] | str:
        """The results, or what went wrong."""
        try:
            return self.pool.submit(_run_batch, cases, names, self.device).result()
        except Exception as error:
            self.pool.shutdown()
            self.pool = _processes(1)
            return f"{type(error).__name__}: {error}"[:300]


def _measure_in_batches(cases: Sequence[Case], names: list[str], device: str) -> Iterator[Result]:
    batches = deque(in_batches(cases))
    lost = 0
    child = _Child(device)
    while batches:
        batch = batches.popleft()
        outcome = child.run(batch, names)
        if not isinstance(outcome, str):
            yield from outcome
        elif len(batch) > 1:
            print(f"retrying a batch case by case, after {outcome}", file=sys.stderr)
            batches.extendleft([case] for case in reversed(batch))
        else:
            yield _measure_apart(batch[0], names, child, outcome)
            lost += 1
            if lost == MOST_LOST_CASES:
                print(f"giving up after {lost} cases have ended their process", file=sys.stderr)
                break
    child.pool.shutdown()


def _measure_apart(case: Case, names: list[str], child: _Child, failure: str) -> Result:
    """Run each contender of a failed case alone, to learn whose failure it is."""
    result = Result.of(case)
    for name in names:
        outcome = child.run([case], [name]) if len(names) > 1 else failure
        if isinstance(outcome, str):
            result.failures[name] = outcome
            continue
        (alone,) = outcome
        result.device, result.nbytes = alone.device, result.nbytes or alone.nbytes
        result.microseconds = alone.microseconds | result.microseconds
        result.launches = alone.launches | result.launches
        result.kernels = alone.kernels | result.kernels
        result.failures |= alone.failures
        result.errors |= alone.errors
    return result


def _warm_in_parallel(cases: Sequence[Case], names: Sequence[str], device: str) -> None:
    count = min(MOST_WARMING_PROCESSES, os.cpu_count() or 1, len(cases) // 4)
    print(f"warming the caches of {' and '.join(names)} in {count} processes", file=sys.stderr)
    # One peer after the other, so that XLA seldom times its choices beside torch.compile's.
    with _processes(count) as pool, suppress(BrokenProcessPool):
        for name in names:
            for case in cases:
                pool.submit(_warm, case, name, device)


def _processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


# Only the children import PyTorch, which takes seconds.


def _run_batch(cases: Sequence[Case], names: list[str], device: str) -> list[Result]:
    from benchmarks import contest

    return contest.run_batch(cases, names, device)


def _warm(case: Case, name: str, device: str) -> None:
    from benchmarks import contest

    contest.warm(case, name, device)
