"""From Dynamo's graph to a function that calls regions and PyTorch's ops in turn."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from refuse.errors import ArgumentError
from refuse.frontends.torch import nodes, report, rewrites, scalars
from refuse.frontends.torch.ahead import compile_ahead
from refuse.frontends.torch.decompositions import decompositions
from refuse.frontends.torch.layouts import settle_layouts
from refuse.frontends.torch.partition import Group, partition
from refuse.frontends.torch.region import Region, region_of
from refuse.frontends.torch.signs import keep_signs
from refuse.frontends.torch.support import sort_out

OPTIONS = {"products": ("auto", "all", "none"), "device": (None, "sim")}


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="refuse")` calls."""
    if mode is not None:
        raise ArgumentError(f"refuse has no mode {mode!r}", hint="leave out mode=")
    for name, value in (options or {}).items():
        if value not in OPTIONS.get(name, ()):
            raise ArgumentError(f"unknown option {name}={value!r}", hint=f"choose from {OPTIONS}")
    if not settle_layouts(module):
        return _uncompiled(module)
    # Left on, a checkpointed dropout would get a generator of its own, and not draw as in eager.
    with functorch_config.patch(graphsafe_rng_functionalization=False):
        return aot_autograd(**compilers(**(options or {})))(module, inputs)


def _uncompiled(module: fx.GraphModule) -> Callable[..., Any]:
    keep_signs(module.graph)
    module.recompile()
    reason = "only eager mode knows the layout that it reads, so PyTorch runs its whole graph"

    def run(*args: Any) -> Any:
        for each in report.OPEN:
            each._fallbacks["aten.as_strided.default", reason] += 1
        return module.forward(*args)

    return run


def compilers(**options: Any) -> dict[str, Any]:
    """Our settings for AOTAutograd."""
    return {
        "fw_compiler": partial(compile_graph, judge=scalars.guarded, **options),
        "bw_compiler": partial(compile_graph, judge=scalars.proven, **options),
        "decompositions": decompositions(),
        "partition_fn": _split,
        "keep_inference_input_mutations": True,
    }


def _split(joint: fx.GraphModule, *args: Any, **more: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    keep_signs(joint.graph)
    rewrites.widen_totals(joint.graph)
    rewrites.save_what_extremes_are_sought_in(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **more)
    rewrites.preserve_saved_arguments(forward.graph, more["num_fwd_outputs"])
    forward.recompile()
    return forward, backward


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    judge: scalars.Judge,
    products: str = "auto",
    device: str | None = None,
) -> Callable[[list[Any]], Any]:
    """A function that empties its list of arguments, so that each is freed after its last use."""
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    keep_signs(module.graph)
    rewrites.name_written_tensors(module.graph)
    ours, reasons = sort_out(module.graph, products, tf32, judge)
    rewrites.align_operands(module.graph, ours)
    writer, calls = _Writer(module.graph), []
    for step in partition(module.graph, ours):
        if isinstance(step, Group):
            calls.append(region_of(step, ours, device, tf32))
            writer.call(*calls[-1], step.outputs)
        else:
            writer.value(step)
    compile_ahead(calls, ours)
    forward = fx.GraphModule(module, writer.graph).forward
    fallbacks = Counter((str(node.target), reason) for node, reason in reasons.items())

    def run(args: list[Any]) -> Any:
        for each in report.OPEN:
            each._fallbacks.update(fallbacks)
        return forward(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Writer:
    """Builds the graph that runs. FX turns it into Python that drops each value when it is dead."""

    def __init__(self, original: fx.Graph) -> None:
        self.graph = fx.Graph()
        args = self.graph.placeholder("arguments")
        given = original.find_nodes(op="placeholder")
        self.values = {node: self.graph.call_method("pop", (args,)) for node in reversed(given)}

    def value(self, node: fx.Node) -> fx.Node:
        """The node's value. If no region has made it, PyTorch does."""
        if node not in self.values:
            self.values[node] = self.graph.node_copy(node, self.value)
        return self.values[node]

    def call(self, region: Region, arguments: list[fx.Node], outputs: list[fx.Node]) -> None:
        def fused(*args: Any) -> list[torch.Tensor]:
            return region(*args)

        results = self.graph.call_function(fused, tuple(map(self.value, arguments)))
        fresh = [node for node in outputs if not nodes.written(node)]
        for k, node in enumerate(fresh):
            self.values[node] = self.graph.call_function(operator.getitem, (results, k))
