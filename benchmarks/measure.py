"""Measure cases in a child process, which is replaced if it dies.

A kernel that faults leaves its process unable to use the GPU. That should cost one row of the
table, and not the whole run.
"""

import argparse
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.results import EXPERT, PEERS, Result, save

BATCH = 12  # cases that share a profiler session, and so are in GPU memory together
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


def measure(cases: Sequence[Case], options: argparse.Namespace) -> Iterator[Result]:
    """The cases' results, in order and as they come. The JSON file is kept up to date."""
    names = contender_names(options)
    if "compile" in names and len(cases) > BATCH:
        _warm_in_parallel(cases, options.device)
    results = []
    for result in _measure_in_batches(cases, names, options.device):
        results.append(result)
        if options.json:
            save(results, options.json)
        yield result


def _measure_in_batches(cases: Sequence[Case], names: list[str], device: str) -> Iterator[Result]:
    batches = deque(cases[start : start + BATCH] for start in range(0, len(cases), BATCH))
    lost = 0
    child = _processes(1)
    while batches:
        batch = batches.popleft()
        try:
            yield from child.submit(_run_batch, batch, names, device).result()
        except Exception as error:
            child.shutdown()
            child = _processes(1)
            message = f"{type(error).__name__}: {error}"[:300]
            if len(batch) > 1:
                print(f"retrying a batch case by case, after {message}", file=sys.stderr)
                batches.extendleft([case] for case in reversed(batch))
                continue
            result = Result.of(batch[0])
            result.failures["refuse"] = message
            yield result
            lost += 1
            if lost == MOST_LOST_CASES:
                print(f"giving up after losing {lost} cases", file=sys.stderr)
                break
    child.shutdown()


def _warm_in_parallel(cases: Sequence[Case], device: str) -> None:
    count = min(MOST_WARMING_PROCESSES, os.cpu_count() or 1, len(cases) // 4)
    print(f"warming torch.compile's cache in {count} processes", file=sys.stderr)
    with _processes(count) as pool:
        for case in cases:
            pool.submit(_warm, case, device)


def _processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


# Only the children import PyTorch, which takes seconds.


def _run_batch(cases: Sequence[Case], names: list[str], device: str) -> list[Result]:
    from benchmarks import contest

    return contest.run_batch(cases, names, device)


def _warm(case: Case, device: str) -> None:
    from benchmarks import contest

    contest.warm_torch_compile(case, device)
