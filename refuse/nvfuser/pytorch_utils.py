"""The module of this name in nvFuser."""

from refuse.frontends.nvfuser.mistakes import entry_point
from refuse.frontends.nvfuser.promotion import DataType, data_type

__all__ = ["python_scalar_to_nvfuser_dtype", "torch_dtype_to_nvfuser_dtype"]


@entry_point
def torch_dtype_to_nvfuser_dtype(dtype: object) -> DataType:
    return data_type(dtype)


@entry_point
def python_scalar_to_nvfuser_dtype(a: complex) -> DataType:
    return data_type(type(a))
