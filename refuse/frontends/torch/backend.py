"""From Dynamo's graph to a function that calls regions and PyTorch's ops in turn."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from refuse.errors import warn
from refuse.frontends.torch import (
    attention,
    convolutions,
    cuda_graphs,
    masks,
    nodes,
    report,
    rewrites,
    scalars,
)
from refuse.frontends.torch.ahead import compile_ahead
from refuse.frontends.torch.decompositions import decompositions
from refuse.frontends.torch.extract import region_of
from refuse.frontends.torch.layouts import are_layouts_known, settle_layouts
from refuse.frontends.torch.partition import Group, partition
from refuse.frontends.torch.settings import Settings
from refuse.frontends.torch.signs import keep_signs
from refuse.frontends.torch.support import CONTROL_FLOW, sort_out
from refuse.frontends.torch.writer import Boxed, Writer
from refuse.frontends.torch.writes import keep_apart, write_in_place


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="refuse")` calls."""
    settings = Settings.of(mode or "default", options or {})
    if not settle_layouts(module):
        return _uncompiled(module)
    meanings, still_hold = masks.read_masks(module, inputs)
    if still_hold is None:
        return _traced(settings, meanings, module, inputs)
    with_masks = _copied(module)
    slow = torch.compile(with_masks.forward, backend=partial(_traced, settings, {}), dynamic=True)
    fast = _traced(settings, meanings, module, inputs)
    return lambda *args: fast(*args) if still_hold(args) else slow(*args)


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    """With graphs of its own, and the same tensors."""
    new = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, inner in new.named_children():
        setattr(new, name, _copied(inner) if isinstance(inner, fx.GraphModule) else inner)
    return new


def _traced(
    settings: Settings,
    meanings: dict[fx.Node, attention.Meaning],
    module: fx.GraphModule,
    inputs: Sequence[Any],
) -> Callable[..., Any]:
    if are_layouts_known(module):
        attention.simplify_calls(module, meanings, settings)
        convolutions.as_products(module, settings)
    for each in nodes.modules(module):
        each.recompile()
    # Left on, a checkpointed dropout would get a generator of its own, and not draw as in eager.
    with functorch_config.patch(graphsafe_rng_functionalization=False):
        return aot_autograd(**compilers(settings))(module, inputs)


def _uncompiled(module: fx.GraphModule) -> Callable[..., Any]:
    keep_signs(module.graph)
    module.recompile()
    reason = "only eager mode knows the layout that it reads, so PyTorch runs its whole graph"

    def run(*args: Any) -> Any:
        for each in report.OPEN:
            each._fallbacks["aten.as_strided.default", reason] += 1
        return module.forward(*args)

    return run


def compilers(settings: Settings) -> dict[str, Any]:
    """The keywords that AOTAutograd takes."""
    return {
        "inference_compiler": partial(_compile_pass, settings, "inference"),
        "fw_compiler": partial(_compile_pass, settings, "forward"),
        "bw_compiler": partial(_compile_pass, settings, "backward"),
        "decompositions": decompositions(),
        "partition_fn": _split,
        "keep_inference_input_mutations": True,
    }


def _split(joint: fx.GraphModule, *args: Any, **more: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    keep_signs(joint.graph)
    rewrites.widen_totals(joint.graph)
    rewrites.recompute_signs(joint.graph)
    rewrites.save_operands_of_extremes(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **more)
    rewrites.preserve_saved_arguments(forward.graph, more["num_fwd_outputs"])
    forward.recompile()
    return forward, backward


def _compile_pass(
    settings: Settings, kind: cuda_graphs.Pass, module: fx.GraphModule, inputs: Sequence[Any]
) -> Boxed:
    judge = scalars.proven if kind == "backward" else scalars.guarded
    run = compile_graph(module, settings, judge)
    if settings.replayed:
        run = cuda_graphs.replayed(run, module, kind)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def compile_graph(module: fx.GraphModule, settings: Settings, judge: scalars.Judge) -> Boxed:
    graph = module.graph
    keep_signs(graph)
    written_early = write_in_place(graph)
    ours, reasons, chains = sort_out(graph, settings, judge)
    rewrites.align_operands(graph, ours)
    _warn_of_flex_attention(graph)

    writer = Writer(module, ours)
    calls = []
    for name in _bodies(graph):
        writer.bodies[name] = compile_graph(module.get_submodule(name), settings, judge)
    for step in partition(graph, ours, chains):
        if isinstance(step, Group):
            region, arguments = region_of(step, ours, settings)
            calls.append((region, arguments))
            writer.call(region, arguments, step.outputs)
        else:
            writer.value(step)
    compile_ahead(calls, ours)
    forward = writer.finish()
    fallbacks = Counter((str(node.target), reason) for node, reason in reasons.items())

    def run(args: list[Any]) -> Any:
        for each in report.OPEN:
            each._fallbacks.update(fallbacks)
        if written_early:
            keep_apart(args, written_early)
        return forward(args)

    return run


def _bodies(graph: fx.Graph) -> list[str]:
    """The names of the graphs that `cond`, `while_loop` and their relatives call."""
    named = (x for x in graph.find_nodes(op="get_attr") if not nodes.tensors(x))
    called = (x for x in named if all(nodes.name(user) in CONTROL_FLOW for user in x.users))
    return [*dict.fromkeys(x.target for x in called if x.users)]


def _warn_of_flex_attention(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if nodes.name(node) == "flex_attention":
            message = "PyTorch runs this flex_attention unfused, and stores every score"
            hint = "write the attention out with @ and softmax, or use scaled_dot_product_attention"
            warn(message, hint=hint, where=nodes.origin(node))
