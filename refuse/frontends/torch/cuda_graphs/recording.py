"""One CUDA graph, the memory that it works in, and how its results leave that memory.

The caller's results are copies, so it may keep them. What is saved for a backward pass is lent
instead, and until all of that has been dropped, no graph runs in the same memory.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from refuse.frontends.torch import report
from refuse.runtime.arrays.pytorch import LIBRARY, strided_view
from refuse.runtime.devices import gpu_of

MOST_ARENAS = 16  # for each stream: so many forward passes may be waiting for their backward one


class Arena:
    """A pool of memory, in which recordings take turns on one stream."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.last: Recording | None = None  # which also keeps the pool alive


_arenas: dict[Any, weakref.WeakValueDictionary[int, Arena]] = defaultdict(
    weakref.WeakValueDictionary
)


_abandoned: list[Any] = []


def free_arena(device: torch.device) -> Arena | None:
    arenas = _arenas[device.index, LIBRARY.stream(device.index)]
    for k in range(MOST_ARENAS):
        arena = arenas.get(k) or arenas.setdefault(k, Arena())
        if not (arena.last and arena.last.is_lending()):
            return arena
    return None


class Recording:
    def __init__(
        self,
        run: Callable[[list[Any]], Any],
        args: list[Any],
        moving: list[int],
        results: int | None,
        arena: Arena,
    ) -> None:
        self.arena, self.graph = arena, torch.cuda.CUDAGraph()
        self.gpu: Any = gpu_of(f"cuda:{torch.cuda.current_device()}")
        self.buffers = {k: _room_for(args[k]) for k in moving}
        given = [*args]
        for k, buffer in self.buffers.items():
            given[k] = strided_view(buffer, args[k].shape, args[k].stride(), 0)
        with report.set_aside() as self.report:
            outputs = self._capture(run, [*given])

        # Each tensor among the outputs is a view of an argument, a copy or a loan.
        owners = {_memory(x): k for k, x in enumerate(given) if isinstance(x, Tensor)}
        copied: dict[Any, Tensor] = {}
        lent: dict[Any, Tensor] = {}
        self.outputs: list[Any] = []
        for n, x in enumerate(outputs):
            if not isinstance(x, Tensor):
                self.outputs.append((None, x, None))
                continue
            is_saved = results is not None and n >= results
            key: Any = owners.get(_memory(x))
            if key is not None and not (is_saved and key in moving) and given[key].dtype == x.dtype:
                source, start = 0, given[key].storage_offset()
            else:
                source, key, start = 2 if is_saved else 1, (_memory(x), x.dtype), 0
                (lent if is_saved else copied).setdefault(key, _unowned(x))
            self.outputs.append((source, key, (x.shape, x.stride(), x.storage_offset() - start)))
        self.copied, self.lent = copied, lent
        self._loans = [x.untyped_storage() for x in lent.values()]
        self._idle = self._uses()
        arena.last = self

    def _capture(self, run: Callable[[list[Any]], Any], args: list[Any]) -> Sequence[Any]:
        """cuBLAS must take its workspace from the pool, and may not keep it for other graphs."""
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()  # which cannot be done if memory runs out during the capture
        try:
            with torch.cuda.stream(self.arena.stream):
                self.graph.capture_begin(self.arena.pool, capture_error_mode="relaxed")
                try:
                    return run(args)
                finally:
                    self.graph.capture_end()
        except BaseException:
            self._abandon()
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()

    def _abandon(self) -> None:
        """PyTorch leaves its allocators and its generator as they were during a failed capture."""
        _abandoned.append(self.graph)  # to which an allocator still points
        with suppress(RuntimeError):  # unless the capture did end
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self.arena.pool)
        self.arena.pool = torch.cuda.graph_pool_handle()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.zeros(1, device="cuda")

    def _uses(self) -> list[int]:
        return [torch._C._storage_Use_Count(x._cdata) for x in self._loans]

    def is_lending(self) -> bool:
        return self._uses() != self._idle

    def replay(self, args: list[Any]) -> list[Any]:
        self.gpu.check_indices()
        report.repeat(self.report)
        self.arena.last = self
        if buffers := self.buffers:
            spans = [strided_view(args[k], x.shape, (1,), 0) for k, x in buffers.items()]
            torch._foreach_copy_([*buffers.values()], spans)
        self.graph.replay()
        copies = {key: torch.empty_like(x) for key, x in self.copied.items()}
        if copies:
            torch._foreach_copy_([*copies.values()], [*self.copied.values()])
        sources: Any = args, copies, self.lent
        return [
            key if source is None else strided_view(sources[source][key], *place)
            for source, key, place in self.outputs
        ]


def _memory(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def _room_for(x: Tensor) -> Tensor:
    """As many elements as it spans, and aligned as it is, so that the same kernels serve."""
    span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    skipped = x.data_ptr() % 16 // x.itemsize
    return x.new_empty(skipped + span * (x.numel() > 0))[skipped:]


def _unowned(x: Tensor) -> Tensor:
    """All of its storage, which the pool may give to other recordings."""
    old = x.untyped_storage()
    new = torch._C._construct_storage_from_data_pointer(old.data_ptr(), x.device, old.nbytes())
    return x.new_empty(0).set_(new)
