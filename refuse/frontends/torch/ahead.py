"""Compiling all of a graph's regions at once, so that the driver works on them side by side.

Fake tensors tell what most regions will be called with. The rest compile at their first call.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, fx

from refuse.errors import RefuseError
from refuse.frontends.torch import nodes
from refuse.frontends.torch.extract import may_be_padded
from refuse.frontends.torch.region import Region
from refuse.jitting import backends
from refuse.jitting.kernels import emit_all
from refuse.kernel.target import LINE


def compile_ahead(calls: Sequence[tuple[Region, list[fx.Node]]], ours: set[fx.Node]) -> None:
    expected = dict.fromkeys((region, _predict(region, given, ours)) for region, given in calls)
    for device in {region.device for region, _ in expected}:
        with suppress(RefuseError):  # it is raised again by the call that needs the region
            graphs = {
                (region, key): region.translate(*key)
                for region, key in expected
                if key and region.device == device and not region.plans.get(key)
            }
            plans = {(x, key): x.plans.schedule(graphs[x, key], device) for x, key in graphs}
            kernels = [kernel for plan in plans.values() for kernel in plan.kernels]
            emit_all(backends.emitter(device), True, kernels)
            for (region, key), plan in plans.items():
                entry = region.plans.fixed(graphs[region, key], region.load, device, plan)
                region.plans.put(key, entry)


def _predict(region: Region, given: list[fx.Node], ours: set[fx.Node]) -> tuple[Any, ...] | None:
    """The key of the region's first call, if the fake tensors tell it."""
    fakes = list(map(nodes.example, given))
    if not all(isinstance(x, Tensor) and nodes.is_fixed(x) for x in fakes):
        return None
    if any(may_be_padded(nodes.base(node), ours) and _is_ragged(node) for node in given):
        return None
    return region.key_of(fakes, [x.storage_offset() * x.itemsize for x in fakes[: region.tensors]])


def _is_ragged(node: fx.Node) -> bool:
    """Whether padding would move the rows of this tensor."""
    return any(x.ndim > 1 and nodes.row_bytes(x) % LINE for x in nodes.tensors(nodes.base(node)))
