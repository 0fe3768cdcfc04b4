"""Calling `scaled_dot_product_attention` in the form that has the fastest kernel.

This looks at Dynamo's graph, since PyTorch chooses that kernel as soon as AOTAutograd traces it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

from refuse.dtypes import BOOL, DType
from refuse.frontends.torch import nodes
from refuse.frontends.torch.constants import Constants
from refuse.frontends.torch.layouts import hold_to_prediction
from refuse.frontends.torch.nodes import traced
from refuse.frontends.torch.settings import Settings
from refuse.frontends.torch.table import TABLE, typed
from refuse.graph import build, views
from refuse.ir import Node as Value, pointwise
from refuse.runtime.lru import LRUCache

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
FEW_QUERIES = 4  # of a decoding step, for which PyTorch's masked kernels leave most SMs idle
MOST_SIZES = 4096  # for which the masks are known to have kept their meaning, or not

Meaning = Literal["all", "causal"] | None
Check = Callable[[Sequence[Any]], bool]


def calls_in(module: GraphModule) -> list[Node]:
    return nodes.named_calls(module, scaled_dot_product_attention, PARAMETERS)


# Masks that depend on no input


def read_masks(
    module: GraphModule, inputs: Sequence[Any]
) -> tuple[dict[Node, Meaning], Check | None]:
    """The calls whose masks say no more than a flag would, and a check of that for other sizes."""
    masked = [call for call in calls_in(module) if _may_drop_mask(call)]
    if not masked:
        return {}, None
    constants, masks = Constants(module), {call: call.kwargs["attn_mask"] for call in masked}

    def meanings(calls: Sequence[Node], args: Sequence[Any]) -> dict[Node, Meaning]:
        known: dict[Any, Meaning] = {}  # layers share their mask
        for call in calls:
            if (recipe := recipes[call]) and recipe not in known:
                known[recipe] = _meaning(constants.evaluate(recipe, masks[call], args))
        return {call: known[recipes[call]] for call in calls if known.get(recipes[call])}

    recipes = {call: constants.recipe(masks[call], call) for call in masked}
    found = {call: x for call, x in meanings(masked, inputs).items() if x == "all" or _spans(call)}
    if not (found and constants.symbols):
        return found, None
    checked: LRUCache[bool] = LRUCache(MOST_SIZES)

    def still_hold(args: Sequence[Any]) -> bool:
        sizes = tuple([args[k] for k in constants.symbols.values()])
        known = checked.get(sizes)
        return checked.put(sizes, meanings(list(found), args) == found) if known is None else known

    return found, still_hold


def _may_drop_mask(call: Node) -> bool:
    """Another kernel would draw other numbers for dropout. If the program asks whether it is being
    compiled, as `transformers` does before it builds a mask, eager mode has that other kernel."""
    mask, query = call.kwargs.get("attn_mask"), traced(call.kwargs["query"])
    if mask is None or call.kwargs.get("is_causal") or traced(mask).requires_grad:
        return False
    if not nodes.is_fixed(traced(mask)) and _has_few_queries(call):
        return False  # it grows at each step, and would be checked at each
    draws = call.kwargs.get("dropout_p") and query.is_cuda
    return not draws or any("is_compiling" in code.co_names for code in nodes.traced_code())


def _meaning(mask: Tensor | None) -> Meaning:
    if mask is None or mask.ndim < 2 or mask.numel() == 0:
        return None
    mask = mask[tuple(slice(None if step else 1) for step in mask.stride()[:-2])]
    seen = mask if mask.dtype == torch.bool else mask == 0
    if seen.all():
        return "all"
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    is_exact = mask.dtype == torch.bool or (seen | mask.isneginf()).all()
    return "causal" if is_exact and (seen == causal).all() else None


def _spans(call: Node) -> bool:
    """Whether the mask has a row for each query and a column for each key, and is not broadcast."""
    mask, query, key = (traced(call.kwargs[name]) for name in ("attn_mask", "query", "key"))
    return nodes.shape_of(mask)[-2:] == (nodes.shape_of(query)[-2], nodes.shape_of(key)[-2])


# The calls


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
    return is_grouped and has_usual_mask and _has_few_queries(call)


def _has_few_queries(call: Node) -> bool:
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


def _attend(out: DType, q: Value, k: Value, v: Value, mask: Value, scale: float | None) -> Value:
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
    weights = pointwise("exp", scores - peak)
    total = build.matmul(build.widen(build.cast(weights, out)), build.widen(v))
    total = build.where(build.equal(peak, -math.inf), 0, total / build.reduce("add", weights, (3,)))
    return build.reshape(build.cast(total, out), (batch, heads, queries, width))


TABLE["refuse.attend"] = _attend
