"""Attention as an expert would call it: cuDNN's kernel where there is one, or flex_attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from benchmarks.chained_workloads import CAP, WINDOW

Modify = Callable[..., Tensor]  # from a score if it takes one, a batch, a head, and two positions


def attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def attention_causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v, is_causal=True)


def attention_decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads, keys, values = (x.flatten(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(heads, keys, values, enable_gqa=True).view_as(q)


def attention_capped_window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _flex(q, k, v, lambda s, b, h, i, j: CAP * torch.tanh(s / CAP), _in_window)


def attention_alibi(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
    return _flex(q, k, v, lambda s, b, h, i, j: s + slopes[h, 0, 0] * (j - i), _is_past)


def attention_prefix(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _flex(q, k, v, None, _is_past_or_prefix)


def attention_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return _flex(q, k, v, lambda s, b, h, i, j: s + bias[h, i, j], None)


def _is_past(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def _in_window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < WINDOW)


def _is_past_or_prefix(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) | (j < WINDOW)


def _flex(q: Tensor, k: Tensor, v: Tensor, score: Modify | None, mask: Modify | None) -> Any:
    blocks = _block_mask(mask, q.shape[-2], k.shape[-2], q.device) if mask else None
    return _compiled()(q, k, v, score_mod=score, block_mask=blocks)


@functools.cache
def _block_mask(mask: Modify, queries: int, keys: int, device: torch.device) -> Any:
    return flex_attention.create_block_mask(mask, None, None, queries, keys, device)


@functools.cache
def _compiled() -> Any:
    return torch.compile(flex_attention.flex_attention, dynamic=False)
