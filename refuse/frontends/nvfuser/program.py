"""A definition as a list of recorded calls, the handles that they return, and its source text."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from refuse import ir
from refuse.dtypes import DType
from refuse.errors import ArgumentError, BoundsError, DTypeError, Origin, user_line
from refuse.frontends.nvfuser.mistakes import entry_point
from refuse.frontends.nvfuser.promotion import DataType, Number, Value, data_type, our_dtype
from refuse.frontends.nvfuser.table import RANDOM_STATE, SPELLINGS, TABLE, Dims, Size, Sizes
from refuse.ir import Node


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not isinstance(plain(operands[-1]), Handle | numbers.Real):
            return NotImplemented
        return operands[0]._program.call(name, *(operands[::-1] if reflected else operands))

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


class Handle:
    """A value of a definition. As in nvFuser, `/` is `div` and `%` is `mod`."""

    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to ours

    def __init__(self, program: Program, letter: str) -> None:
        self._program, self._name = program, f"{letter}{len(program.makers)}"

    def __repr__(self) -> str:
        return self._name

    @entry_point
    def dtype(self) -> DataType:
        return self._program.dtype_of(self)

    def is_tensor(self) -> bool:
        return isinstance(self, Tensor)

    def is_symbolic(self) -> bool:
        """Whether it is anything but a constant that `define_scalar` was given."""
        maker = self._program.makers[self]
        return maker.method != "define_scalar" or maker.is_input

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __neg__, __abs__, __invert__ = map(_operator, ("neg", "abs", "bitwise_not"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))
    __hash__ = object.__hash__


class Scalar(Handle):
    def __init__(self, program: Program) -> None:
        super().__init__(program, "S")

    @entry_point
    def __bool__(self) -> bool:
        message = f"{self} has no truth value until the definition is executed"
        raise DTypeError(message, hint="choose with fd.ops.where")


class Tensor(Handle):
    def __init__(self, program: Program, ndim: int) -> None:
        super().__init__(program, "T")
        self.ndim = ndim

    @entry_point
    def size(self, dim: int) -> Scalar:
        return self._program.call("size", self, dim)

    def shape(self) -> Vector:
        return Vector(self.size(dim) for dim in range(self.ndim))


class Vector(list[Scalar]):
    """A list, as in nvfuser_direct, that also answers as the older package's class does."""

    @property
    def size(self) -> int:
        return len(self)

    @entry_point
    def at(self, index: int) -> Scalar:
        if not isinstance(index, numbers.Integral):
            raise DTypeError(f"at: index must be an integer, not {index!r}")
        if not -len(self) <= index < len(self):
            raise BoundsError(f"at: index {index} is out of bounds for a vector of {len(self)}")
        return self[index]


class Statement(NamedTuple):
    """`results = fd.method(**arguments)`."""

    method: str  # such as "define_tensor" or "ops.add"
    arguments: dict[str, Any]
    results: tuple[Handle, ...]
    origin: Origin | None

    def __str__(self) -> str:
        texts, by_position = [], True
        for name, value in self.arguments.items():
            by_position = by_position and isinstance(value, Handle) and name not in RANDOM_STATE
            texts.append(source(value) if by_position else f"{name}={source(value)}")
        targets = ", ".join(map(repr, self.results))
        if self.method == "define_vector":
            targets = f"[{targets}]"
        call = f"fd.{self.method}({', '.join(texts)})"
        return f"{targets} = {call}" if targets else call

    @property
    def is_input(self) -> bool:
        return self.method.startswith("define_") and self.arguments.get("value") is None


def source(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(source, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        sign = "-" if math.copysign(1, value) < 0 else ""  # which a NaN does not print
        return f'float("{sign}{abs(value)}")'
    return repr(value)


def plain(value: Any) -> Any:
    """`value` with lists for sequences, and Python's numbers for NumPy's."""
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def handles_in(value: Any) -> Iterator[Handle]:
    return (x for x in (value if isinstance(value, list) else [value]) if isinstance(x, Handle))


def _list_of(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(isinstance(x, kind) for x in value)


# What may be passed for a parameter with each annotation.
_ACCEPTED: dict[Any, tuple[str, Callable[[Any], bool]]] = {
    Node: ("a tensor", lambda x: isinstance(x, Tensor)),
    Value: ("a tensor, a scalar or a real number", lambda x: isinstance(x, Handle | numbers.Real)),
    Sequence[Node]: ("a list of tensors", lambda x: _list_of(Tensor)(x) and len(x) > 0),
    Size: ("an integer or a scalar", lambda x: isinstance(x, int | Scalar)),
    Sizes: ("a list of integers or scalars", _list_of(int | Scalar)),
    int: ("an integer", lambda x: isinstance(x, int)),
    bool: ("a bool", lambda x: isinstance(x, int)),
    Sequence[int]: ("a list of integers", _list_of(int)),
    Dims: ("an axis or a list of axes", lambda x: isinstance(x, int) or _list_of(int)(x)),
    DType: ("a DataType", lambda x: isinstance(x, DataType)),
}
_REQUIRED = {kind | None: kind for kind in _ACCEPTED}


def annotation(name: str, parameter: str) -> Any:
    """That of an op's parameter, without any `| None`."""
    given = TABLE[name].signature.parameters[parameter].annotation
    return _REQUIRED.get(given, given)


class Program:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.inputs: list[Statement] = []
        self.makers: dict[Handle, Statement] = {}
        self.dtypes: dict[Handle, DataType] = {}  # as far as anyone has asked
        self.sizing: set[Handle] = set()  # the scalars that a size is computed from
        self.draws = 0  # how many calls draw random numbers without a seed of their own

    def __str__(self) -> str:
        lines = [f"    {statement}\n" for statement in self.statements] or ["    pass\n"]
        return "def nvfuser_fusion(fd: FusionDefinition) -> None:\n" + "".join(lines)

    def add(self, method: str, arguments: dict[str, Any], ranks: Sequence[int | None]) -> list[Any]:
        """Records a call, and returns a tensor for each rank and a scalar for each None."""
        for value in arguments.values():
            for handle in handles_in(value):
                if handle._program is not self:
                    raise ArgumentError(f"{method}: {handle} belongs to another FusionDefinition")
        results: list[Handle] = []
        statement = Statement(method, arguments, (), user_line())
        for rank in ranks:
            results.append(Scalar(self) if rank is None else Tensor(self, rank))
            self.makers[results[-1]] = statement
        self.statements.append(statement._replace(results=tuple(results)))
        if statement.is_input:
            self.inputs.append(self.statements[-1])
        return results

    @entry_point
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Records an op of the table."""
        op, arguments = TABLE[name], _checked_arguments(name, args, kwargs)
        if op.rank:
            defaults = {key: x.default for key, x in op.signature.parameters.items()}
            rank = op.rank(SimpleNamespace(**(defaults | arguments)))
        else:
            operands = (x for value in arguments.values() for x in handles_in(value))
            rank = max((x.ndim for x in operands if isinstance(x, Tensor)), default=None)
        results = self.add(f"ops.{name}", arguments, [rank] * op.results)
        for parameter, value in arguments.items():
            if annotation(name, parameter) in (Size, Sizes):
                self._note_sizes(list(handles_in(value)))
        if op.draws(arguments):
            self.draws += 1
        return results[0] if op.results == 1 else tuple(results)

    def output(self, output: Any, alias_input: Any = None, stride_order: Any = None) -> None:
        if not isinstance(output, Handle):
            raise DTypeError(f"add_output needs a tensor, not {output!r}")
        arguments: dict[str, Any] = {"output": output}
        if stride_order is not None:
            arguments["output"] = self.call("stride_order", output, stride_order)
        if alias_input is not None:
            maker = self.makers.get(alias_input) if isinstance(alias_input, Tensor) else None
            if maker is None or not maker.is_input or maker.arguments["is_cpu"]:
                message = f"alias_input must be an input tensor in memory, not {alias_input!r}"
                raise ArgumentError(message)
            if any(x.arguments.get("alias_input") is alias_input for x in self.statements):
                raise ArgumentError(f"another output already overwrites {alias_input}")
            arguments["alias_input"] = alias_input
        self.add("add_output", arguments, [])

    def dtype_of(self, handle: Handle) -> DataType:
        for statement in self.statements:
            if handle in self.dtypes:
                break
            if statement.results and statement.results[0] not in self.dtypes:
                self.dtypes.update(zip(statement.results, self._dtypes_of(statement), strict=True))
        return self.dtypes[handle]

    def _dtypes_of(self, statement: Statement) -> list[DataType]:
        """No dtype depends on a size, so an op is tried on operands whose sizes are all 1."""
        arguments = statement.arguments
        if "dtype" in arguments or statement.is_input:
            return [arguments.get("dtype", DataType.Int)] * len(statement.results)
        name = statement.method.removeprefix("ops.")
        op = TABLE[name]
        if op.draws(arguments):
            arguments = arguments | dict.fromkeys(RANDOM_STATE, 0)
        given = {key: self._placeholder(x, annotation(name, key)) for key, x in arguments.items()}
        results = op.translate(**given)
        return [data_type(node.dtype) for node in ([results] if op.results == 1 else results)]

    def _placeholder(self, value: Any, kind: Any) -> Any:
        if isinstance(value, list):
            return [self._placeholder(item, kind) for item in value]
        if kind in (Size, Sizes):
            return 1
        if isinstance(value, Tensor):
            ones = (1,) * value.ndim
            return ir.Input(ones, our_dtype(self.dtypes[value], "dtype"), ones)
        if kind == Value:
            dtype = self.dtypes[value] if isinstance(value, Scalar) else data_type(type(value))
            return Number(ir.Scalar(our_dtype(dtype, "dtype")))
        return value

    def _note_sizes(self, waiting: list[Handle]) -> None:
        while waiting:
            handle = waiting.pop()
            if isinstance(handle, Scalar) and handle not in self.sizing:
                self.sizing.add(handle)
                for value in self.makers[handle].arguments.values():
                    waiting += handles_in(value)


def _checked_arguments(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by the table's names, without those that say "not given"."""
    signature = TABLE[name].signature
    parameters = signature.parameters
    if name in ("reshape", "view", "squeeze"):  # in older scripts, the old shape comes second
        has_two_lists = len(args) == 3 and isinstance(args[2], list | tuple)
        args = (args[0], args[2]) if has_two_lists else args
        kwargs = {key: value for key, value in kwargs.items() if key != "original_shape"}
    renamed = {old: new for old, new in SPELLINGS.items() if old not in parameters}
    named = [(renamed.get(key, key), x) for key, x in kwargs.items()]
    if args and isinstance(args[-1], DataType) and "dtype" in parameters:
        args, named = args[:-1], [*named, ("dtype", args[-1])]  # overloads omit what lies between
    try:
        if len(dict(named)) < len(named):
            raise TypeError("an argument is given twice")
        given = signature.bind_partial(*args, **dict(named)).arguments
    except TypeError as error:
        hint = f"its parameters are {', '.join(parameters)}"
        raise DTypeError(f"{name}: {error}", hint=hint) from None

    arguments = {key: plain(x) for key, x in given.items() if x is not None}
    arguments = {key: x for key, x in arguments.items() if x is not DataType.Null}
    unseeded = RANDOM_STATE if arguments.keys().isdisjoint(RANDOM_STATE) else ()
    for key, parameter in parameters.items():
        if key not in arguments and parameter.default is parameter.empty and key not in unseeded:
            raise DTypeError(f"{name} needs the argument {key}")
    for key, value in arguments.items():
        wanted, accepts = _ACCEPTED[annotation(name, key)]
        if not accepts(value):
            raise DTypeError(f"{name}: {key} must be {wanted}, not {value!r}")
        if isinstance(value, DataType):
            our_dtype(value, name)
    return arguments
