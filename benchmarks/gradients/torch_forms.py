"""The gradients in PyTorch. `torch.func` lets `torch.compile` see both passes as one graph."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gradients.workloads import EPS
from benchmarks.torch_forms import attention_capped_window, attention_causal


def _both_ways(function: Callable[..., Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
    result, pull = torch.func.vjp(function, *operands[:-1])
    return result, *pull(operands[-1], create_graph=False)  # or it avoids its fused kernels


def attention_causal_grad(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return _both_ways(attention_causal, q, k, v, g)


def attention_capped_window_grad(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return _both_ways(attention_capped_window, q, k, v, g)


def norm_gate_grad(x: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return _both_ways(lambda x, w: F.silu(F.rms_norm(x, w.shape, w, EPS)), x, w, g)[1:]


def embedding_grad(table: Tensor, ids: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return _both_ways(lambda table: F.embedding(ids, table), table, g)[1:]
