"""One clock for every contender: how long a call keeps the GPU busy.

CUPTI, read through `torch.profiler`, sees each kernel, copy and fill of the process, whoever
launched it. Their durations are summed, so nobody pays for Python or for gaps between launches.

Contenders take turns in short bursts, because sustained load lowers a GPU's clocks. The first
call of a burst is not counted: it pays for what the contender before it left in the cache.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Call = Callable[[], Sequence[Any]]

ROUNDS = 4
COUNTED_CALLS = 5  # in each round
MARKER = "spin_kernel"  # what `torch.cuda._sleep` launches; it parts one burst from the next
ATTEMPTS = 3


@dataclass(frozen=True)
class Timing:
    microseconds: float
    launches: int
    kernels: dict[str, float]  # each one's share, in microseconds


class Event(NamedTuple):
    name: str
    microseconds: float


def time_calls(contests: Sequence[dict[str, Call]], device: str) -> list[dict[str, Timing]]:
    """Time the contenders of many contests at once, as the profiler is slow to start."""
    if device == "cpu":
        return [{name: _wall_time(call) for name, call in c.items()} for c in contests]

    turns = [
        (number, name)
        for number, contest in enumerate(contests)
        for _ in range(ROUNDS)
        for name in contest
    ]
    recorded = _record([contests[number][name] for number, name in turns])
    bursts = defaultdict(list)
    for turn, burst in zip(turns, recorded, strict=True):
        bursts[turn].append(burst)
    return [
        {name: summarise(bursts[number, name]) for name in contest}
        for number, contest in enumerate(contests)
    ]


def summarise(bursts: Sequence[Sequence[Event]]) -> Timing:
    """The mean call, leaving out bursts of which the profiler dropped an event."""
    most = max(map(len, bursts))
    if most == 0:
        raise RuntimeError("the profiler saw a call do nothing on the GPU")
    whole = [burst for burst in bursts if len(burst) == most]
    launches = round(most / (1 + COUNTED_CALLS))

    kernels: dict[str, float] = defaultdict(float)
    for burst in whole:
        for event in burst[-launches * COUNTED_CALLS :]:
            kernels[event.name] += event.microseconds / (len(whole) * COUNTED_CALLS)
    return Timing(sum(kernels.values()), launches, dict(kernels))


def split_at_markers(events: Sequence[Event]) -> list[list[Event]]:
    """The runs of events that lie between two markers."""
    marks = [position for position, event in enumerate(events) if MARKER in event.name]
    return [list(events[start + 1 : end]) for start, end in zip(marks, marks[1:], strict=False)]


def _record(calls: Sequence[Call]) -> list[list[Event]]:
    """A burst of events for each call. If a marker is lost, we cannot tell whose they are."""
    for _ in range(ATTEMPTS):
        bursts = split_at_markers(_profile(calls))
        if len(bursts) == len(calls):
            return bursts
    raise RuntimeError(f"the profiler reported {len(bursts)} of {len(calls)} bursts")


def _profile(calls: Sequence[Call]) -> list[Event]:
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        _idle()
        _mark()
        for call in calls:
            for _ in range(1 + COUNTED_CALLS):
                results = call()
            wait_for(results)
            _mark()
        _idle()

    on_gpu = [
        event
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    on_gpu.sort(key=lambda event: event.time_range.start)
    return [Event(event.name, event.time_range.elapsed_us()) for event in on_gpu]


def _mark() -> None:
    torch.cuda.synchronize()
    torch.cuda._sleep(1000)
    torch.cuda.synchronize()


def _idle() -> None:
    """Fill time with work that does not matter: events near a session's ends tend to get lost."""
    for _ in range(10):
        torch.ones(1, device="cuda").item()
        time.sleep(0.005)


def _wall_time(call: Call) -> Timing:
    """For trying the benchmarks without a GPU. Launches are not counted."""
    start = time.perf_counter()
    for _ in range(COUNTED_CALLS):
        wait_for(call())
    return Timing((time.perf_counter() - start) / COUNTED_CALLS * 1e6, 0, {})


def wait_for(results: Sequence[Any]) -> None:
    """JAX may return before it has launched anything."""
    for result in results:
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()
