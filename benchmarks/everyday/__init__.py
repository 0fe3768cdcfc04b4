"""Programs from many fields, each as its users would write it in NumPy.

They come in the sizes of `workloads`, and the sizes of a product are M, N, K.

    case = PROGRAMS["sobel"]["small"]
    refuse.jit(case.function)(*case.arrays())
"""

from benchmarks.everyday import (
    finance,
    geometry,
    images,
    layers,
    optimisers,
    quantisation,
    signals,
    statistics,
    stencils,
)
from benchmarks.everyday.table import PROGRAMS

FIELDS = (
    finance,
    geometry,
    images,
    layers,
    optimisers,
    quantisation,
    signals,
    statistics,
    stencils,
)

__all__ = ["FIELDS", "PROGRAMS"]
