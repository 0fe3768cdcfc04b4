"""Runs NumPy code on tracers for its arguments, and records the graph that it computes."""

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
