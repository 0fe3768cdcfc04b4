"""Attention masks that depend on no input, and say no more than a flag would.

Without its mask, a call of `scaled_dot_product_attention` may take a faster kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from refuse.frontends.torch import nodes
from refuse.frontends.torch.attention import Meaning, calls_in, has_few_queries
from refuse.frontends.torch.constants import Constants
from refuse.frontends.torch.nodes import traced
from refuse.runtime.lru import LRUCache

MOST_SIZES = 4096  # for which the masks are known to have kept their meaning, or not

Check = Callable[[Sequence[Any]], bool]


def read_masks(
    module: GraphModule, inputs: Sequence[Any]
) -> tuple[dict[Node, Meaning], Check | None]:
    """The calls whose masks say no more than a flag would, and a check of that for other sizes."""
    masked = [call for call in calls_in(module) if _may_drop_mask(call)]
    if not masked:
        return {}, None
    constants = Constants(module)
    masks = {call: call.kwargs["attn_mask"] for call in masked}
    recipes = {call: constants.recipe(masks[call], call) for call in masked}

    def meanings(calls: Sequence[Node], args: Sequence[Any]) -> dict[Node, Meaning]:
        known: dict[Any, Meaning] = {}  # layers share their mask
        for call in calls:
            if (recipe := recipes[call]) and recipe not in known:
                known[recipe] = _meaning(constants.evaluate(recipe, masks[call], args))
        return {call: known[recipes[call]] for call in calls if known.get(recipes[call])}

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
    if not nodes.is_fixed(traced(mask)) and has_few_queries(call):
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
