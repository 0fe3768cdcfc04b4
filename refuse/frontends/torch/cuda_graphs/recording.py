"""One CUDA graph, the memory that it works in, and how its results leave that memory.

The caller's results are copies, so it may keep them. What is saved for a backward pass is lent
instead, and until all of that has been dropped, no graph runs in the same memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from refuse.frontends.torch import nodes, report
from refuse.frontends.torch.writer import Boxed
from refuse.runtime.arrays.pytorch import LIBRARY, strided_view
from refuse.runtime.devices import gpu_of

MOST_ARENAS = 16  # for each stream: so many forward passes may be waiting for their backward one


class Arena:
    """A pool of memory, in which recordings take turns on one stream."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.last: Recording | None = None  # which also keeps the pool alive


class Output(NamedTuple):
    """A view of an argument, of a copy that each replay makes, or of a loan."""

    source: Literal["argument", "copy", "loan"]
    key: Any  # a position, or else a storage and a dtype
    place: tuple[Any, ...]  # its shape, strides and offset


_arenas: dict[Any, WeakValueDictionary[int, Arena]] = defaultdict(WeakValueDictionary)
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
        self, run: Boxed, args: list[Any], moving: list[int], results: int | None, arena: Arena
    ) -> None:
        self.arena, self.graph = arena, torch.cuda.CUDAGraph()
        self.gpu: Any = gpu_of(f"cuda:{torch.cuda.current_device()}")
        self.buffers = {k: _room_for(args[k]) for k in moving}
        given = [*args]
        for k, buffer in self.buffers.items():
            given[k] = strided_view(buffer, args[k].shape, args[k].stride(), 0)
        with report.set_aside() as self.report:
            outputs = self._capture(run, [*given])

        self.copied: dict[Any, Tensor] = {}
        self.lent: dict[Any, Tensor] = {}
        owners = {nodes.memory(x): k for k, x in enumerate(given) if isinstance(x, Tensor)}

        def describe(x: Tensor, is_saved: bool) -> Output:
            k, layout = owners.get(nodes.memory(x)), (x.shape, x.stride())
            if k is not None and given[k].dtype == x.dtype and not (is_saved and k in moving):
                offset = x.storage_offset() - given[k].storage_offset()
                return Output("argument", k, (*layout, offset))
            key = nodes.memory(x), x.dtype
            (self.lent if is_saved else self.copied).setdefault(key, _unowned(x))
            return Output("loan" if is_saved else "copy", key, (*layout, x.storage_offset()))

        saved = range(len(outputs) if results is None else results, len(outputs))
        self.outputs = [
            describe(x, k in saved) if isinstance(x, Tensor) else x for k, x in enumerate(outputs)
        ]
        self._loans = [x.untyped_storage() for x in self.lent.values()]
        self._idle = self._uses()
        arena.last = self

    def _capture(self, run: Boxed, args: list[Any]) -> Sequence[Any]:
        """cuBLAS must take its workspace from the pool, and may not keep it for other graphs."""
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()  # which cannot be done if memory runs out during the capture
        try:
            with torch.cuda.stream(_stream_to_record(self.gpu)):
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
        sources: Any = {"argument": args, "copy": copies, "loan": self.lent}
        return [
            strided_view(sources[x.source][x.key], *x.place) if isinstance(x, Output) else x
            for x in self.outputs
        ]


@cache
def _stream_to_record(gpu: Any) -> Any:
    """Not one of PyTorch's few, on which another thread might be at work."""
    return torch.cuda.ExternalStream(gpu.new_stream(), gpu.ordinal)


def _room_for(x: Tensor) -> Tensor:
    """As many elements as it spans, and aligned as it is, so that the same kernels serve."""
    skipped = x.data_ptr() % 16 // x.itemsize
    return x.new_empty(skipped + nodes.span(x))[skipped:]


def _unowned(x: Tensor) -> Tensor:
    """All of its storage, which the pool may give to other recordings."""
    old = x.untyped_storage()
    new = torch._C._construct_storage_from_data_pointer(old.data_ptr(), x.device, old.nbytes())
    return x.new_empty(0).set_(new)
