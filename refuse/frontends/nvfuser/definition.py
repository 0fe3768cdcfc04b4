"""`FusionDefinition`: declaring inputs and outputs, and running what was defined."""

from __future__ import annotations

import numbers
import operator
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from refuse import ir
from refuse.errors import ArgumentError, DTypeError, RefuseError
from refuse.explain import Plan
from refuse.frontends import as_input
from refuse.frontends.nvfuser import random, scripts, validation
from refuse.frontends.nvfuser.inputs import Inputs
from refuse.frontends.nvfuser.layout import Promise, compute_tensor_descriptor
from refuse.frontends.nvfuser.mistakes import entry_point
from refuse.frontends.nvfuser.operators import Operators
from refuse.frontends.nvfuser.program import Program, Scalar, Tensor, Vector, plain
from refuse.frontends.nvfuser.promotion import DataType, data_type, our_dtype
from refuse.frontends.nvfuser.translate import translate
from refuse.graph import interpret
from refuse.jitting.kernels import COUNTERS
from refuse.jitting.plans import Entry, PlanCache, Source
from refuse.jitting.variants import Load
from refuse.kernel.target import H100
from refuse.runtime import arrays, call, devices
from refuse.sizes.region import Region

# These steer nvFuser's own compiler, and are accepted so that scripts need no change.
_IGNORED_OPTIONS = {
    "_enable_options",
    "_disable_options",
    "profile",
    "capture_debug_output",
    "override_user_schedule",
}


class FusionDefinition:
    """nvFuser's class of this name. Fill it in a `with` block, or override `definition`."""

    def __init__(self, id: int | None = None, max_length: int | None = None) -> None:
        self._program = Program()
        self.ops = Operators(self._program)
        self._plans: PlanCache[call.Call] = PlanCache()
        self._lock = threading.RLock()
        self._script: str | None = None

    def __enter__(self) -> FusionDefinition:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __repr__(self) -> str:
        return str(self._defined())

    def definition(self) -> None:
        """A subclass may define its fusion here, on `self`. It is called when first needed."""

    def _defined(self) -> Program:
        with self._lock:
            if not self._program.statements:
                self.definition()
        return self._program

    # Defining

    @entry_point
    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """Declares an input, in either of two forms:

        (shape, contiguity=False, dtype=DataType.Float, is_cpu=False, stride_order=[])
        (sizes, strides, dtype=DataType.Float, static_sizes=False, is_cpu=False)
        """
        older = {"symbolic_sizes": "shape", "contiguous": "contiguity"}
        options = {older.get(name, name): plain(value) for name, value in kwargs.items()}
        second = plain(args[1]) if len(args) > 1 else None
        has_strides = isinstance(second, list) and any(type(x) is int for x in second)
        form = _by_strides if has_strides or "strides" in options else Promise.of
        try:
            promise = form(*map(plain, args), **options)
        except RefuseError:
            raise
        except TypeError as error:
            raise DTypeError(f"define_tensor: {error}") from None
        return self._program.add("define_tensor", vars(promise), [len(promise.shape)])[0]

    @entry_point
    def from_pytorch(self, tensor: Any, static_sizes: bool = False) -> Tensor:
        """Declares an input like `tensor`, which may be any library's array."""
        if not arrays.is_array(tensor):
            raise DTypeError(f"from_pytorch needs a tensor, not {type(tensor).__name__}")
        dtype = data_type(tensor.dtype)
        our_dtype(dtype, "from_pytorch")
        shape, _, strides, device = arrays.info_of(tensor)
        is_cpu = device == "cpu" and not shape
        return self.define_tensor(
            sizes=shape, strides=strides, dtype=dtype, static_sizes=static_sizes, is_cpu=is_cpu
        )

    @entry_point
    def define_scalar(self, value: Any = None, dtype: DataType | None = None) -> Scalar:
        """A constant, or without a value an input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        value = plain(value)
        if not isinstance(value, numbers.Number | None):
            raise DTypeError(f"define_scalar needs a number, not {value!r}")
        natural = DataType.Double if value is None else data_type(type(value))
        dtype = natural if dtype in (None, DataType.Null) else dtype
        for each in (dtype, natural):
            our_dtype(each, "define_scalar")
        return self._program.add("define_scalar", {"value": value, "dtype": dtype}, [None])[0]

    define_constant = define_scalar

    @entry_point
    def define_vector(
        self, values: Any = None, dtype: DataType = DataType.Int, *, size: int | None = None
    ) -> Vector:
        """A shape of these integers and scalars, or given a count, an input of as many integers."""
        values = plain(size if values is None else values)
        if isinstance(values, int) and values >= 0:
            return Vector(self._program.add("define_vector", {"size": values}, [None] * values))
        if not isinstance(values, list) or not all(isinstance(x, int | Scalar) for x in values):
            message = f"define_vector needs a count, or integers and scalars, not {values!r}"
            raise DTypeError(message)
        return Vector(x if isinstance(x, Scalar) else self.define_scalar(x, dtype) for x in values)

    @entry_point
    def add_output(self, output: Tensor, alias_input: Any = None, stride_order: Any = None) -> None:
        """Appends a result. One that overwrites `alias_input` is not returned."""
        if isinstance(alias_input, list | tuple):  # either option may come second
            alias_input, stride_order = None, alias_input
        self._program.output(output, alias_input, stride_order)

    # Running

    @entry_point
    def execute(self, inputs: Sequence[Any], **options: Any) -> list[Any]:
        """The results. `device` may be a GPU's number, a `torch.device`, or any of refuse's."""
        return self._run(inputs, **options)[0]

    @entry_point
    def validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[Any] | None = None, **options: Any
    ) -> list[Any]:
        """Executes, and compares with the references, or else with NumPy run op by op."""
        tensors = [x for x in Inputs(self._defined(), inputs).arrays.values() if arrays.is_array(x)]
        before = [] if reference_outputs else list(map(arrays.to_numpy, tensors))
        results, entry, scalars = self._run(inputs, **options)
        graph = entry.variant.graph_at(entry.values) if entry.variant else entry.graph
        fresh = [output.node for output in graph.outputs if not output.overwrites]
        checked = [(f"output {k}", node, results[k]) for k, node in enumerate(fresh)]
        if not reference_outputs:
            for output in graph.outputs:
                if old := output.overwrites:
                    checked.append((old.name, output.node, tensors[graph.inputs.index(old)]))
            given: dict[ir.Node, Any] = dict(zip(graph.inputs, before, strict=False))
            given |= dict(zip(graph.scalars, scalars, strict=True))
            reference_outputs = interpret.evaluate([node for _, node, _ in checked], given)
        if len(reference_outputs) != len(checked):
            message = f"there are {len(checked)} outputs, and {len(reference_outputs)} references"
            raise ArgumentError(message)
        for each, reference in zip(checked, reference_outputs, strict=True):
            validation.compare(*each, reference)
        return results

    @entry_point
    def plan(self, inputs: Sequence[Any], arch: str | None = None) -> Plan:
        """What `execute` would now launch for these tensors or Specs.

        With `arch`, it is what a first call would launch there, and needs no GPU.
        """
        given = Inputs(self._defined(), inputs)
        tensors = list(given.arrays.values()) or [_nothing_on(None)]
        if arch is not None or not all(map(arrays.is_array, tensors)):
            graph = translate(self._program, given.leaves())
            return Plan("nvfuser_fusion", self._plans.first_call(graph, arch or H100.arch))
        source = self._source(given, tensors, None)
        entry = self._plans.get(given.key(tensors, None)[0])
        entry = entry or self._plans.find(source.geometry, lambda base, _: base)
        plan = self._plans.review(entry) if entry else self._plans.preview(source)[0]
        return Plan("nvfuser_fusion", plan)

    @entry_point
    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that defines this fusion, and executes it on random tensors like `inputs`."""
        return scripts.repro(self._defined(), inputs)

    @entry_point
    def last_repro_script(self) -> str:
        if self._script is None:
            hint = "pass save_repro_inputs=True to execute"
            raise ArgumentError("no inputs were saved", hint=hint)
        return self._script

    def _run(
        self,
        inputs: Sequence[Any],
        device: Any = None,
        save_repro_inputs: bool = False,
        print_repro: bool = False,
        **ignored: Any,
    ) -> tuple[list[Any], Entry[call.Call], list[Any]]:
        """The results, the plan that gave them, and the values of its scalars."""
        if unknown := ignored.keys() - _IGNORED_OPTIONS:
            raise DTypeError(f"execute has no option {unknown.pop()}")
        program = self._defined()
        given = Inputs(program, inputs)
        if save_repro_inputs:
            self._script = self.repro_script_for(inputs)
        if print_repro:
            print(self.repro_script_for(inputs))

        if device is not None:
            is_number = isinstance(device, numbers.Integral)
            device = f"cuda:{operator.index(device)}" if is_number else str(device)
        tensors = list(given.arrays.values()) or [_nothing_on(device)]
        if not all(map(arrays.is_array, tensors)):
            given.leaves()  # which refuses all but a Spec
            raise ArgumentError("a Spec holds no data to compute with", hint="pass it to .plan()")
        key, addresses = given.key(tensors, device)
        entry = self._plans.get(key) or self._plans.add(
            key,
            given.geometry(tensors, device),
            lambda: self._source(given, tensors, device),
            lambda variant, values: variant.resized(values, tensors),
        )

        scalars = list(given.scalars.values())
        if program.draws:
            scalars += random.next_state(entry.device, program.draws)
        return entry.loaded.run(tensors, addresses, scalars), entry, scalars

    def _source(self, given: Inputs, tensors: list[Any], asked: str | None) -> Source:
        devices.check_name(asked)
        names = [x.name for x in given.leaves().values() if isinstance(x, ir.Input)] or [""]
        device = call.choose_device(asked, tensors, names)

        def translated(numbers: list[int], region: Region | None) -> tuple[ir.Graph, Load]:
            graph = translate(self._program, given.leaves(numbers if region else None))
            COUNTERS.traces += 1
            if not graph.inputs:
                graph = ir.Graph((as_input(tensors[0]),), graph.outputs, graph.scalars)
            return graph, lambda executable, _: call.Call(executable, device, tensors)

        return Source(given.geometry(tensors, asked), names, device, translated)


def _by_strides(
    sizes: list[int],
    strides: list[int],
    dtype: DataType = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
) -> Promise:
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = [n if static_sizes or n == 1 else -1 for n in sizes]
    return Promise.of(shape, contiguity, dtype, is_cpu, stride_order)


def _nothing_on(device: str | None) -> Any:
    """Results follow the library and the device of the input tensors. If there are none: this."""
    torch = sys.modules.get("torch")
    if torch is None:
        return np.empty(0)
    wants_gpu = device is None or device.startswith("cuda")
    on_gpu = wants_gpu and torch.cuda.is_available()
    return torch.empty(0, device=(device or "cuda") if on_gpu else "cpu")
