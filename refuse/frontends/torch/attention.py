"""Calling `scaled_dot_product_attention` in the form that has the fastest kernel.

This looks at Dynamo's graph, since PyTorch chooses that kernel as soon as AOTAutograd traces it.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

from refuse import ir
from refuse.dtypes import BOOL, DType
from refuse.frontends.torch import nodes
from refuse.frontends.torch.layouts import hold_to_prediction
from refuse.frontends.torch.nodes import traced
from refuse.frontends.torch.settings import Settings
from refuse.frontends.torch.table import TABLE, typed
from refuse.graph import build, views

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
FEW_QUERIES = 4  # of a decoding step, for which PyTorch's masked kernels leave most SMs idle

Meaning = Literal["all", "causal"] | None
"""What a mask lets each query see, if a flag could say the same."""


def calls_in(module: GraphModule) -> list[Node]:
    return nodes.named_calls(module, scaled_dot_product_attention, PARAMETERS)


def simplify_calls(module: GraphModule, meanings: dict[Node, Meaning], settings: Settings) -> None:
    for call in calls_in(module):
        options, query = dict(call.kwargs), traced(call.kwargs["query"])
        if call in meanings:
            options |= {"attn_mask": None, "is_causal": meanings[call] == "causal"}
        is_half = settings.multiplies_halves(query) and query.ndim == 4
        if is_half and call in meanings and nodes.typical(query.shape[-1]) <= 256:
            options |= _shared_heads(call)
        elif is_half and call not in meanings and _is_decoding(call):
            options |= _shared_heads(call)
            call.target = torch.ops.refuse.attend.default
            options = {name: options.get(name) for name in (*PARAMETERS[:4], "scale")}
        if options != call.kwargs and _layout_matters(call):
            hold_to_prediction(call, trust=True)
        call.kwargs = options


def _layout_matters(node: Node) -> bool:
    """Another kernel lays its result out in another way, and a later `view` might raise."""
    moved = ("transpose", "permute", "reshape", "flatten")
    others = (user for user in node.users if nodes.name(user) not in ("contiguous", "linear"))
    return any(nodes.name(user) not in moved or _layout_matters(user) for user in others)


def _is_decoding(call: Node) -> bool:
    options, result = call.kwargs, traced(call)
    if not options.get("attn_mask") or options.get("dropout_p") or options.get("is_causal"):
        return False
    operands = [traced(options[name]) for name in PARAMETERS[:3]]
    if result.requires_grad or any(x.ndim != 4 or x.dtype != result.dtype for x in operands):
        return False
    q, k, v = map(nodes.shape_of, operands)
    is_grouped = 0 not in q + k + v and q[0] == k[0] and k[:2] == v[:2] and q[1] % k[1] == 0
    has_usual_mask = traced(options["attn_mask"]).dtype in (torch.bool, result.dtype)
    return is_grouped and has_usual_mask and has_few_queries(call)


def has_few_queries(call: Node) -> bool:
    count = traced(call).shape[-2]
    return isinstance(count, int) and count <= FEW_QUERIES


def _shared_heads(call: Node) -> dict[str, Any]:
    """If keys and values were repeated for a group of query heads, those before the repeat."""
    query, *pair = (call.kwargs[name] for name in PARAMETERS[:3])
    heads = {nodes.shape_of(traced(x))[1:2] for x in (query, *pair)}
    if not all(map(_repeats_heads, pair)) or len(heads) > 1:
        return {}
    if len({nodes.shape_of(traced(x.args[0]))[1] for x in pair}) > 1:
        return {}
    for k, repeated in enumerate(pair):
        with call.graph.inserting_before(repeated):
            pair[k] = call.graph.call_function(_each_head_once, (repeated.args[0],))
    return {"key": pair[0], "value": pair[1], "enable_gqa": True}


def _repeats_heads(node: Node) -> bool:
    """By `repeat_interleave`, or as `x[:, :, None].expand(b, h, n, s, d).reshape(b, -1, s, d)`."""
    if len(node.users) > 1 or not node.args or traced(node).ndim != 4:
        return False
    source = node.args[0]
    if nodes.name(node) == "repeat_interleave":
        given = dict(zip(("repeats", "dim"), node.args[1:], strict=False)) | node.kwargs
        return isinstance(given.get("repeats"), int) and given.get("dim") in (1, -3)
    if nodes.name(node) not in ("reshape", "flatten") or nodes.name(source) != "expand":
        return False
    old, new = (nodes.shape_of(traced(x)) for x in (source.args[0], source))
    if len(old) != 5 or len(new) != 5 or old[2] != 1:
        return False
    return nodes.shape_of(traced(node)) == (new[0], new[1] * new[2], *new[3:])


def _each_head_once(x: Tensor) -> Tensor:
    return (x[:, :, 0] if x.ndim == 5 else x).clone()  # as the repeat was a copy


# Attention of a few queries, which is ours


@torch.library.custom_op("refuse::attend", mutates_args=())
def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, scale: float | None
) -> Tensor:
    options: Any = {"scale": scale, "enable_gqa": True}
    return scaled_dot_product_attention(query, key, value, attn_mask, **options).contiguous()


@attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, scale: float | None) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def _attend(
    out: DType, q: ir.Node, k: ir.Node, v: ir.Node, mask: ir.Node, scale: float | None
) -> ir.Node:
    """The queries of a group of heads are the rows of one product. A row with no key gives 0."""
    (batch, heads, queries, depth), (_, groups, keys, width) = q.shape, v.shape
    frame = (batch, groups, heads // groups * queries, keys)
    q, k = build.reshape(q, (*frame[:3], depth)), views.permute(k, (0, 1, 3, 2))
    scores = build.matmul(build.widen(q), build.widen(k))
    scores = scores * (1 / math.sqrt(depth) if scale is None else scale)
    mask = build.reshape(build.expand(mask, (batch, heads, queries, keys)), frame)
    if mask.dtype == BOOL:
        scores = build.where(mask, scores, -math.inf)
    else:
        scores = scores + typed(mask, scores.dtype)
    peak = build.reduce("maximum", scores, (3,))
    weights = ir.pointwise("exp", scores - peak)
    total = build.matmul(build.widen(build.cast(weights, out)), build.widen(v))
    total = build.where(build.equal(peak, -math.inf), 0, total / build.reduce("add", weights, (3,)))
    return build.reshape(build.cast(total, out), (batch, heads, queries, width))


TABLE["refuse.attend"] = _attend
