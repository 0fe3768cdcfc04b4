"""nvFuser's Python interface, so that its scripts run with only their import changed."""

from refuse.frontends.nvfuser.definition import FusionDefinition
from refuse.frontends.nvfuser.layout import compute_contiguity, compute_tensor_descriptor
from refuse.frontends.nvfuser.program import Scalar, Tensor, Vector
from refuse.frontends.nvfuser.promotion import DataType
from refuse.nvfuser import pytorch_utils

TensorView, Val = Tensor, Scalar  # their names in nvfuser_direct

__all__ = ["DataType", "FusionDefinition", "Scalar", "Tensor", "TensorView", "Val", "Vector"]
__all__ += ["compute_contiguity", "compute_tensor_descriptor", "pytorch_utils"]
