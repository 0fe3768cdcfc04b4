"""Runs NumPy code on tracers for its arguments, and records the graph that it computes.

Start with `tracer.py`, `tracing.py` and `ufuncs.py`: the other modules of operations, which are
imported below, are more of the same. `dispatcher.py` leads from a call to its plan. `frozen/` and
`held/` are about what a function reads beside its arguments, and nothing of fusion needs them.
"""

# Importing a module of operations registers them with the tracer.
from refuse.frontends.numpy import (  # noqa: F401
    covariance,
    creation,
    elementwise,
    indexing,
    joining,
    linalg,
    namespace,
    numerical,
    products,
    reductions,
    ufuncs,
    views,
    writing,
)
from refuse.frontends.numpy.tracer import Tracer
from refuse.frontends.numpy.tracing import is_traced, trace

__all__ = ["Tracer", "is_traced", "trace"]
