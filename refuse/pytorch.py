"""refuse as a back end of `torch.compile`. Importing this module imports PyTorch."""

from refuse.frontends.torch.backend import backend
from refuse.frontends.torch.report import Report

__all__ = ["Report", "backend"]
