"""The experts' kernels for attention, forward and then backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.expert_forms import attention_capped_window, attention_causal


def _both_ways(function: Callable[..., Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in operands[:-1]]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, operands[-1])


def attention_causal_grad(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return _both_ways(attention_causal, q, k, v, g)


def attention_capped_window_grad(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return _both_ways(attention_capped_window, q, k, v, g)
