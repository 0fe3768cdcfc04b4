"""Run a batch of cases in this process: check every contender, then time those that are right."""

import faulthandler
import os
import traceback
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.nn.functional as F

from benchmarks import clock, contenders
from benchmarks.cases import Case
from benchmarks.results import Result

PATIENCE = 120  # seconds that one step may take, before we take it for a hang and exit

# How far an element may be off, relative to its own size plus the typical size in its array.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
TF32_TOLERANCE = 5e-3
# For the gradients of attention, the typical size is that in the element's row and the NEARBY rows
# on each side. One row alone will not do: that of a query with a single key is exactly 0.
# Rounding to bfloat16 where the experts' kernels do, and nowhere else, gives errors of up to 0.027.
ATTENTION_GRADIENT_TOLERANCE, NEARBY = 4e-2, 8
PEER_ALLOWANCE = 10  # they may round to 16 bits after every op


def run_batch(cases: Sequence[Case], names: Sequence[str], device: str) -> list[Result]:
    results = [Result.of(case) for case in cases]
    contests = []
    for case, result in zip(cases, results, strict=True):
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        contests.append(_qualify(case, names, device, result))

    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    time_contests(contests, results, device)
    faulthandler.cancel_dump_traceback_later()
    return results


def time_contests(
    contests: Sequence[dict[str, clock.Call]], results: Sequence[Result], device: str
) -> None:
    """Enter each contest's timings in its result."""
    for result, timings in zip(results, clock.time_calls(contests, device), strict=True):
        result.device = "CPU" if device == "cpu" else torch.cuda.get_device_name()
        for name, timing in timings.items():
            result.microseconds[name] = timing.microseconds
            result.launches[name] = timing.launches
            result.kernels[name] = timing.kernels


def warm(case: Case, name: str, device: str) -> None:
    """Leave the case's kernels in the disk cache. A failure will show again when it counts."""
    # Many processes share the GPU, and XLA's own allocator never gives memory back.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    with suppress(Exception):
        clock.wait_for(contenders.CONTENDERS[name](case, case.tensors(device))())
    faulthandler.cancel_dump_traceback_later()
    torch.cuda.empty_cache()


def _qualify(
    case: Case, names: Sequence[str], device: str, result: Result
) -> dict[str, clock.Call]:
    """The calls that give the right answer, and a copy of as many bytes."""
    tensors = case.tensors(device)
    expected = contenders.reference(case, tensors)
    calls = {}
    output_bytes = 0
    for name in names:
        if name in case.left_out or (name == "expert" and not case.has_heads):
            continue
        torch.cuda.empty_cache()  # XLA and refuse cannot use what PyTorch keeps
        try:
            call = contenders.CONTENDERS[name](case, tensors)
            allowance = 1 if name == "refuse" else PEER_ALLOWANCE
            checked_bytes, result.errors[name] = _check(call, expected, case, allowance)
        except Exception as error:
            if name == "refuse" and not isinstance(error, WrongResult):
                traceback.print_exc(limit=-3)
            result.failures[name] = f"{type(error).__name__}: {error}"[:300]
            if device != "cpu":
                torch.cuda.synchronize()  # raises if the GPU is lost to this process
        else:
            calls[name] = call
            output_bytes = output_bytes or checked_bytes

    if calls:
        result.nbytes = output_bytes + sum(operand.nbytes for operand in case.operands)
        calls["copy"] = contenders.copy_of(result.nbytes, device)
    del expected
    torch.cuda.empty_cache()
    return calls


class WrongResult(Exception):
    pass


def _check(
    call: clock.Call, expected: Sequence[torch.Tensor], case: Case, allowance: int
) -> tuple[int, float]:
    """Raise unless the call is right. Returns its results' bytes, and its error over tolerance."""
    # The caching allocator hands the second call the blocks that the first gave back.
    _poison(call())
    results = call()
    clock.wait_for(results)
    tensors = [r if isinstance(r, torch.Tensor) else torch.from_dlpack(r) for r in results]
    share = 0.0
    try:
        for position, (got, want) in enumerate(zip(tensors, expected, strict=True)):
            if got.shape != want.shape:
                raise WrongResult(f"result {position} is {got.shape}, not {want.shape}")
            tolerance, nearby = _bound(case, position, got.dtype)
            errors = errors_of(got, want, nearby)
            if tolerance:
                share = max(share, errors.max().item() / tolerance)
            wrong = ~(errors <= tolerance * allowance)
            if not wrong.any():
                continue
            if case.jumps and position == 0:
                misses = (got[wrong].double() - want[wrong].double()).abs()
                if case.jumps.excuse(misses, got.numel()):
                    continue
            where = f"{wrong.sum().item()} of {got.numel()} elements"
            raise WrongResult(f"result {position} is off by {errors.max().item():.2g}, at {where}")
    finally:
        _poison(results)  # or the next contender could inherit a right answer
    return sum(tensor.nbytes for tensor in tensors), share


def _bound(case: Case, position: int, dtype: torch.dtype) -> tuple[float, int | None]:
    """A result's tolerance, and the `nearby` of `errors_of`."""
    tolerance = TF32_TOLERANCE if case.tf32 else TOLERANCES.get(dtype, 0)
    if case.has_heads:
        return (ATTENTION_GRADIENT_TOLERANCE, NEARBY) if position else (2 * tolerance, 0)
    return tolerance, 0 if case.by_row else None


def _poison(results: Sequence[object]) -> None:
    for result in results:
        if isinstance(result, torch.Tensor):
            result.fill_(torch.nan if result.is_floating_point() else -1)


def errors_of(got: torch.Tensor, want: torch.Tensor, nearby: int | None = None) -> torch.Tensor:
    """The typical size is that in the whole array, or in a row and `nearby` rows on each side."""
    want = want.double()
    squares = want.square().mean(None if nearby is None else -1, keepdim=True)
    if nearby:
        squares = F.avg_pool2d(squares, (2 * nearby + 1, 1), 1, (nearby, 0), False, False)
    typical = squares.sqrt().clamp(min=1e-30)
    return (got.double() - want).abs() / (want.abs() + typical)
