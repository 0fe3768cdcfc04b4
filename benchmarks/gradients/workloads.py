"""Gradients, each as a user would take it. The last operand of each is the cotangent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import refuse
from benchmarks import workloads
from benchmarks.cases import Case, Operand
from benchmarks.chained_workloads import CHAINED, attention_capped_window, attention_causal
from benchmarks.workloads import Array, Workload, bf16, f32
from refuse import nn

if TYPE_CHECKING:
    import torch

GRADIENTS: dict[str, Workload] = {}
workload: Callable[..., Any] = partial(workloads.workload, table=GRADIENTS)

EPS = 1e-6


class ZipfIds(Operand):
    """Ids that are as uneven as words: the k-th is drawn in proportion to 1 / k."""

    def numpy(self, rng: np.random.Generator) -> Array:
        assert self.between is not None
        ids = np.arange(*self.between).astype(self.dtype)
        weights = 1 / np.arange(1, len(ids) + 1)
        return rng.choice(ids, self.shape, p=weights / weights.sum())

    def tensor(self, device: str) -> torch.Tensor:
        import torch

        return torch.from_numpy(self.numpy(np.random.default_rng(0))).to(device)


def _both_ways(function: Callable[..., Array], *operands: Array) -> tuple[Array, ...]:
    result, pull = refuse.vjp(function, *operands[:-1])
    return result, *pull(operands[-1])


def _qkvg(*shape: int) -> list[Operand]:
    return [bf16(*shape)] * 4


@workload(_qkvg, **CHAINED["attention_causal"].sizes)
def attention_causal_grad(q: Array, k: Array, v: Array, g: Array) -> tuple[Array, ...]:
    return _both_ways(attention_causal, q, k, v, g)


@workload(_qkvg, **CHAINED["attention_capped_window"].sizes)
def attention_capped_window_grad(q: Array, k: Array, v: Array, g: Array) -> tuple[Array, ...]:
    return _both_ways(attention_capped_window, q, k, v, g)


@workload(
    lambda m, n: [bf16(m, n), bf16(n), bf16(m, n)],
    full=(32768, 4096),
    other=(26003, 5120),
    small=(9, 200),
)
def norm_gate_grad(x: Array, w: Array, g: Array) -> tuple[Array, Array]:
    _, pull = refuse.vjp(lambda x, w: nn.silu(nn.rms_norm(x, w.shape, w, EPS)), x, w)
    return pull(g)


@workload(
    lambda m, rows, n: [f32(rows, n), Operand((m,), "int64", between=(0, rows)), f32(m, n)],
    full=(65536, 50257, 768),
    other=(50001, 32000, 1000),
    small=(70, 50, 24),
)
def embedding_grad(table: Array, ids: Array, g: Array) -> tuple[Array]:
    _, pull = refuse.vjp(lambda table: table[ids], table)
    return pull(g)


def cases_of(size: str, **of_attention: Any) -> list[Case]:
    """The cases that count towards the mean. The options are fields of `Case`."""
    cases = [replace(each.case(size), forms=__package__) for each in GRADIENTS.values()]
    return [
        replace(case, has_heads=True, **of_attention) if case.name.startswith("attention") else case
        for case in cases
    ]


def zipf_case(size: str) -> Case:
    """A common id's row is a sum of thousands, so errors count against the size of their row."""
    table, ids, g = GRADIENTS["embedding_grad"].case(size).operands
    operands = table, ZipfIds(ids.shape, ids.dtype, between=ids.between), g
    return Case("embedding_grad_zipf", embedding_grad, operands, by_row=True, forms=__package__)
