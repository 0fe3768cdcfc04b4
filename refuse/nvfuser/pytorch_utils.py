"""The module of this name in nvFuser."""

from refuse.frontends.nvfuser.promotion import data_type as torch_dtype_to_nvfuser_dtype

__all__ = ["torch_dtype_to_nvfuser_dtype"]
