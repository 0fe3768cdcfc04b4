"""Whole scripts that reproduce a call, for a bug report."""

from collections.abc import Sequence
from typing import Any

from refuse import index as ix
from refuse.frontends.nvfuser.program import Program, plain, source
from refuse.runtime import arrays


def repro(program: Program, inputs: Sequence[Any] | None) -> str:
    lines = [
        "import torch",
        "from refuse.nvfuser import FusionDefinition, DataType",
        "",
        str(program),
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    if inputs is not None:
        lines += ["", "inputs = [", *(f"    {_like(x)}," for x in inputs), "]"]
        lines += ["fd.execute(inputs)"]
    return "\n".join(lines) + "\n"


def _like(value: Any) -> str:
    """Source for a number, or for a random tensor of this layout. Integers are safe as indices."""
    if not arrays.is_array(value):
        return source(plain(value))
    shape, dtype, strides, device = arrays.info_of(value)
    length = len(ix.span(shape, strides))
    options = f"dtype=torch.{dtype}, device={device!r}"
    if dtype.kind in "iu":
        options += ", low=0, high=1"
    return f"torch.testing.make_tensor(({length},), {options}).as_strided({shape}, {strides})"
