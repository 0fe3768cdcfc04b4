"""Each contender turns a case and its input tensors into a call that returns a tuple of arrays."""

import os
import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch

import refuse
from benchmarks.cases import Case
from benchmarks.clock import Call


def with_refuse(case: Case, tensors: Sequence[torch.Tensor]) -> Call:
    jitted = refuse.jit(case.function, tf32=case.tf32, keep_bfloat16=case.keep_bfloat16)
    return _bind(jitted, tensors)


def with_eager(case: Case, tensors: Sequence[torch.Tensor]) -> Call:
    return _bind_torch(_form(case, "torch_forms"), tensors, case.tf32)


def with_torch_compile(case: Case, tensors: Sequence[torch.Tensor]) -> Call:
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # A sweep compiles one function for hundreds of shapes.
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 10_000
    # We warm its cache from many processes, and choices timed on a crowded GPU must not be kept.
    inductor.compile_threads = 1
    inductor.autotune_local_cache = False
    compiled = torch.compile(_form(case, "torch_forms"), dynamic=False, fullgraph=True)
    return _bind_torch(compiled, tensors, case.tf32)


def with_xla(case: Case, tensors: Sequence[torch.Tensor]) -> Call:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{tempfile.gettempdir()}/jax-cache")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    import jax

    compact = [_as_jax_would_hold(tensor) for tensor in tensors]
    if compact[0].is_cuda:
        torch.cuda.synchronize()
    arrays = [jax.dlpack.from_dlpack(tensor) for tensor in compact]
    return _bind(jax.jit(_form(case, "jax_forms")), arrays)


def with_expert(case: Case, tensors: Sequence[torch.Tensor]) -> Call:
    return _bind(_form(case, "expert_forms"), tensors)


CONTENDERS = {
    "refuse": with_refuse,
    "eager": with_eager,
    "compile": with_torch_compile,
    "xla": with_xla,
    "expert": with_expert,
}


def copy_of(nbytes: int, device: str) -> Call:
    """The yardstick: a copy that reads half of `nbytes` and writes the other half."""
    source = torch.empty(nbytes // 2, dtype=torch.uint8, device=device).random_()
    return _bind(torch.empty_like(source).copy_, [source])


def reference(case: Case, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The results in float64."""
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
    if not case.has_heads:
        return with_eager(case, wide)()
    heads = wide[0].shape[-3]
    split = (x.expand(*x.shape[:-3], heads, -1, -1).split(1, -3) for x in wide)
    by_head = [with_eager(case, own)() for own in zip(*split, strict=True)]
    return [torch.cat(parts, -3) for parts in zip(*by_head, strict=True)]


def _form(case: Case, module: str) -> Callable[..., Any]:
    return getattr(import_module(f"{case.forms}.{module}"), case.function.__name__)


def _bind(function: Callable[..., Any], args: Sequence[Any]) -> Call:
    def call() -> Sequence[Any]:
        results = function(*args)
        return results if isinstance(results, tuple | list) else (results,)

    return call


def _bind_torch(function: Callable[..., Any], args: Sequence[Any], tf32: bool) -> Call:
    def with_precision(*tensors: torch.Tensor) -> Any:
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        return function(*tensors)

    return _bind(with_precision, args)


def _as_jax_would_hold(tensor: torch.Tensor) -> torch.Tensor:
    """JAX has no strides and no int64. An expanded axis gets size 1, and broadcasts for free."""
    once = tuple(slice(1) if step == 0 else slice(None) for step in tensor.stride())
    tensor = tensor[once].clone(memory_format=torch.contiguous_format)
    return tensor.int() if tensor.dtype == torch.int64 else tensor
