"""Reports on a scheduled graph."""

from refuse.explain.plan import Plan

__all__ = ["Plan"]
