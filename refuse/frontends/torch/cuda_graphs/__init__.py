"""`mode="reduce-overhead"`: a compiled graph is recorded as a CUDA graph, and replayed.

A recording has its addresses and sizes frozen in. So it is found by all the integers of a call,
and by the addresses of the tensors that it uses in place: parameters, what it writes into, and what
a forward pass saved. Other tensors are copied in. A call that has not been seen before just runs.
"""

import threading
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch._guards import TracingContext

from refuse.errors import warn
from refuse.frontends.torch import nodes
from refuse.frontends.torch.cuda_graphs.obstacles import why_not_record
from refuse.frontends.torch.cuda_graphs.recording import Arena, Recording, free_arena
from refuse.frontends.torch.signs import signed
from refuse.frontends.torch.writer import Boxed
from refuse.runtime.lru import LRUCache

Pass = Literal["inference", "forward", "backward"]

MOST_RECORDINGS = 128  # of one graph
# Recording is slow. After each so many, a call must be seen once more before it is worth it.
READY_RECORDINGS, MOST_PATIENCE = 16, 64
_lock = threading.RLock()


def replayed(run: Boxed, module: fx.GraphModule, kind: Pass) -> Boxed:
    graph = module.graph
    gpus = {x.device for node in graph.nodes for x in nodes.tensors(node) if x.is_cuda}
    if not gpus:
        return run
    if found := why_not_record(module, len(gpus)):
        _warn(*found)
        return run
    given = graph.find_nodes(op="placeholder")
    written = {nodes.base(x) for node in graph.nodes for x in nodes.written(node)}
    traced = getattr(TracingContext.try_get(), "fw_metadata", None)
    if kind == "backward":
        in_place = written | {x for x in given if not x.name.startswith("tangents")}
    else:
        in_place = written | {given[k] for k in (traced.static_input_indices if traced else ())}

    def those(test: Callable[[fx.Node], bool]) -> list[int]:
        return [k for k, node in enumerate(given) if test(node)]

    def is_on_gpu(node: fx.Node) -> bool:
        return nodes.device(node) in gpus

    return _Replayer(
        run,
        next(iter(gpus)),
        fixed=those(lambda x: is_on_gpu(x) and x in in_place),
        moving=those(lambda x: is_on_gpu(x) and x not in in_place),
        numbers=those(lambda x: not is_on_gpu(x)),
        results=traced.num_forward if traced and kind == "forward" else None,
        last=graph.output_node().prev,
    )


def _warn(node: fx.Node, reason: str) -> None:
    message = f"this is not replayed as a CUDA graph, since {reason}"
    hint = "move that out of the function, or leave out mode="
    warn(message, hint=hint, where=nodes.origin(node))


def _number_key(value: Any) -> str:
    """A recording has the number frozen in, and `repr` alone would drop the sign of a NaN."""
    return repr(signed(value.item() if isinstance(value, Tensor) else value))


class _Replayer:
    def __init__(
        self,
        run: Boxed,
        device: torch.device,
        fixed: list[int],
        moving: list[int],
        numbers: list[int],  # which may be tensors of rank 0 on the host
        results: int | None,  # after which come the tensors that are saved for the backward pass
        last: fx.Node,
    ) -> None:
        self.run, self.device, self.results, self.last = run, device, results, last
        self.fixed, self.moving, self.numbers = fixed, moving, numbers
        self.sightings: LRUCache[int] = LRUCache(MOST_RECORDINGS)
        self.recordings: LRUCache[Recording] = LRUCache(MOST_RECORDINGS)
        self.arenas: list[Arena] = []  # of each recording ever made: loans may outlast those
        self.has_failed = False

    def __call__(self, args: list[Any]) -> Any:
        with _lock, torch.cuda.device(self.device):
            is_able = not (self.has_failed or torch.cuda.is_current_stream_capturing())
            if is_able and (outputs := self.replay(args)) is not None:
                args.clear()
                return outputs
        return self.run(args)

    def replay(self, args: list[Any]) -> list[Any] | None:
        arena = free_arena(self.device)
        addresses = [args[k].data_ptr() for k in self.fixed]
        alignments = [args[k].data_ptr() % 16 for k in self.moving]
        numbers = [_number_key(args[k]) for k in self.numbers]
        key = (arena, *addresses, *alignments, *numbers)
        if recording := self.recordings.get(key):
            return recording.replay(args)
        earlier = self.sightings.get(key) or 0
        self.sightings.put(key, earlier + 1)
        is_due = earlier > min(len(self.arenas) // READY_RECORDINGS, MOST_PATIENCE)
        if not (is_due and arena and all(args[k].is_cuda for k in self.fixed)):
            return None
        try:
            recording = Recording(self.run, args, self.moving, self.results, arena)
        except RuntimeError as error:  # which the plain run raises again, if the call is at fault
            self.has_failed = True
            _warn(self.last, f"recording it failed: {str(error).splitlines()[0]}")
            return None
        self.arenas.append(arena)
        return self.recordings.put(key, recording).replay(args)
