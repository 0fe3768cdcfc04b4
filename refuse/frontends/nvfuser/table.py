"""The table of translations.

A translation is a function from nodes to nodes whose parameters are those of nvFuser's op. The
annotation of each says what a user may pass for it, and in what form it arrives.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

Size = Annotated[int, "or a scalar, whose value is then part of the plan"]
Sizes = Sequence[Size]
Dims = int | Sequence[int]

Rank = Callable[[Any], int | None]
"""The rank of an op's results, from its arguments by name, when sizes are not known yet."""


class Op(NamedTuple):
    translate: Callable[..., Any]
    signature: inspect.Signature
    rank: Rank | None  # if there is none, the highest rank among the operands
    results: int

    def draws(self, arguments: Mapping[str, Any]) -> bool:
        """Whether a call makes random numbers, and gives no seed of its own."""
        return "rng_seed" in self.signature.parameters and "rng_seed" not in arguments


TABLE: dict[str, Op] = {}
RANDOM_STATE = ("rng_seed", "rng_offset")

# What older releases, and other overloads, call a parameter.
SPELLINGS = {
    "arg1": "arg",
    "axes": "dims",
    "axis": "dims",
    "dim": "dims",
    "output_shape": "shape",
    "size": "shape",
    "shape": "new_shape",
}

_REFUSED = {
    "complex numbers": "complex imag",
    "attention": "sdpfa_fwd sdpfa_bwd",
    "sorting": "argsort topk",
    "scatter": "scatter index_put_accumulate",
    "grouped products": "grouped_mm cutlass_nvfp4_grouped_mm preprocess_grouped_matmul_input_sf",
    "floats of 8 or 4 bits": "scaled_mm nv_block_quantize nv_grouped_block_quantize",
}
MISSING = {name: what for what, names in _REFUSED.items() for name in names.split()}


def op(names: str, rank: Rank | None = None, results: int = 1) -> Callable[[Function], Function]:
    def enter(translate: Function) -> Function:
        entry = Op(translate, inspect.signature(translate), rank, results)
        TABLE.update(dict.fromkeys(names.split(), entry))
        return translate

    return enter
