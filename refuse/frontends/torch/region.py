"""A region: ATen ops that are translated, planned and compiled for each kind of arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._C._dynamo.guards import TensorGuards

from refuse import ir
from refuse.dtypes import DType
from refuse.errors import Origin, located
from refuse.frontends.torch import table
from refuse.frontends.torch.signs import signed
from refuse.index import dense_strides
from refuse.jitting.kernels import COUNTERS
from refuse.jitting.plans import Entry, Options, PlanCache, Source
from refuse.jitting.variants import Load
from refuse.kernel.target import LINE
from refuse.runtime.arrays.base import ArrayInfo
from refuse.runtime.arrays.overlap import Overlaps
from refuse.runtime.arrays.pytorch import FROM_TORCH, LIBRARY
from refuse.runtime.executable import Executable
from refuse.runtime.program import Program
from refuse.sizes.formulas import Values, at
from refuse.sizes.region import Region as SizeRegion
from refuse.sizes.template import Geometry, arrays

MIN_PADDED_ROW = 8 * LINE  # bytes: padding a shorter row would waste too much


@dataclass(frozen=True)
class Slot:
    """Stands for a value. The region's arguments are numbered first, and then its instructions."""

    number: int


class Instruction(NamedTuple):
    op: Any
    dtype: DType
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: Origin


class Result(NamedTuple):
    slot: Slot
    order: tuple[int, ...]  # of its axes in memory, slowest first
    padded: bool  # whether its rows may be moved apart, so that each is aligned
    overwrites: Slot | None

    def strides(self, node: ir.Node) -> tuple[int, ...]:
        shape, size = list(node.shape), node.dtype.itemsize
        if self.padded and len(shape) > 1 and shape[self.order[-1]] * size > MIN_PADDED_ROW:
            shape[self.order[-1]] += -shape[self.order[-1]] % (LINE // size)
        return dense_strides(shape, self.order)


class Compiled(NamedTuple):
    program: Program
    overlaps: Overlaps | None  # if it writes into an argument

    @classmethod
    def of(cls, program: Program, device: str, values: Values) -> "Compiled":
        inputs = program.executable.inputs
        written = {k for k, x in enumerate(inputs) if x.kind == "updated"}
        if not written:
            return cls(program, None)
        sizes = ((at(x.shape, values), x.dtype, at(x.strides, values)) for x in inputs)
        info = [ArrayInfo(*each, device) for each in sizes]
        return cls(program, Overlaps(info, written))


Watcher = Callable[["Region", Entry[Compiled]], None]
WATCHERS: list[Watcher] = []
"""Each is told of every region that runs, and the plan that it runs."""


@dataclass(eq=False)
class Region:
    """It takes the tensors on its own device, then rank-0 tensors on the host, then numbers."""

    device: str
    tf32: bool
    tensors: int
    scalars: int
    instructions: list[Instruction]
    results: list[Result]
    symbolic: bool  # whether its sizes may change from call to call
    tuned: bool

    def __post_init__(self) -> None:
        options = Options(forced={"shared launches": True}, autotune=self.tuned)
        self.plans: PlanCache[Compiled] = PlanCache(options, self.symbolic)

    def caller(self) -> Callable[..., list[torch.Tensor]]:
        """For one place in a graph, whose tensors seldom change but for their addresses."""
        tensors, scalars, address_of = self.tensors, self.scalars, torch.Tensor.data_ptr
        usual: tuple[Any, Entry[Compiled]] | None = None  # a quick test of its tensors, and a plan
        apart: tuple[Any, ...] = ()  # the last plan and addresses that were found not to overlap

        def fused(*args: Any) -> list[torch.Tensor]:
            nonlocal usual, apart
            addresses = [*map(address_of, args[:tensors])]
            is_aligned = not reduce(or_, addresses, 0) % 16
            if usual and is_aligned and usual[0].check(*args):
                entry = usual[1]
            else:
                key = self.key_of(args, addresses)
                entry = self.plans.get(key) or self.add(key)
                may_vary = self.symbolic or len(args) > tensors + scalars
                if is_aligned and not usual and not may_vary:
                    usual = _guard(*args), entry
            program, overlaps = entry.loaded
            # Dynamo does not notice when arguments come to share memory.
            if overlaps and (entry, addresses) != apart:
                shared = {k for pair in overlaps.among(addresses) for k in pair}
                if read := shared.difference(overlaps.written):
                    return fused(*(x.clone() if k in read else x for k, x in enumerate(args)))
                apart = entry, addresses
            for watcher in WATCHERS:
                watcher(self, entry)
            numbers = [x.item() for x in args[tensors : tensors + scalars]] if scalars else ()
            if gpu := program.gpu:
                gpu.check_indices()
            return program.run(addresses, numbers, LIBRARY.stream(gpu.ordinal) if gpu else 0)

        return fused

    def key_of(self, args: Sequence[Any], addresses: list[int]) -> tuple[Any, ...]:
        """All that a plan depends on. Numbers go by their text, which tells 1 from 1.0."""
        pairs = zip(args, addresses, strict=False)
        tensors = [(x.shape, x.dtype, x.stride(), address % 16) for x, address in pairs]
        scalars = [x.dtype for x in args[self.tensors : self.tensors + self.scalars]]
        numbers = [(signed(x), repr(x)) for x in args[self.tensors + self.scalars :]]
        return tuple(tensors), tuple(scalars), tuple(numbers)

    def add(self, key: tuple[Any, ...]) -> Entry[Compiled]:
        geometry = _geometry(*key)

        def resized(base: Compiled, values: Values) -> Compiled:
            return Compiled.of(base.program.resized(values), self.device, values)

        def translate(numbers: list[int], sizes: SizeRegion | None) -> tuple[ir.Graph, Load]:
            graph = self.translate(*_with_numbers(numbers, *key))
            return graph, self._load_variant if sizes else self.load

        def source() -> Source:
            names = [f"tensors[{k}]" for k in range(self.tensors)]
            return Source(geometry, names, self.device, translate)

        return self.plans.add(key, geometry, source, resized)

    def load(self, executable: Executable, ref: Any) -> Compiled:
        return Compiled.of(Program(executable, self.device, LIBRARY), self.device, [])

    def _load_variant(self, executable: Executable, ref: Any) -> Compiled:
        return Compiled(Program(executable, self.device, LIBRARY), None)

    def translate(self, tensors: Any, scalars: Any, numbers: Any) -> ir.Graph:
        COUNTERS.traces += 1
        inputs = tuple(
            ir.Input(tuple(shape), FROM_TORCH[dtype], strides, offset // dtype.itemsize)
            for shape, dtype, strides, offset in tensors
        )
        passed = tuple(ir.Scalar(FROM_TORCH[dtype]) for dtype in scalars)
        values: list[Any] = [*inputs, *passed, *(number for number, _ in numbers)]

        def fetch(arg: Any) -> Any:
            return values[arg.number] if isinstance(arg, Slot) else arg

        for op, dtype, *given, origin in self.instructions:
            args, kwargs = fx.node.map_aggregate(given, fetch)
            if translation := table.lookup(op):
                with located(origin):
                    values.append(translation(dtype, *args, **kwargs))
            else:
                values.append(op(*args))  # it picks one of several results

        def output(result: Result) -> ir.Output:
            node = fetch(result.slot)
            if result.overwrites:
                return ir.Output(node, overwrites=fetch(result.overwrites))
            return ir.Output(node, result.strides(node))

        return ir.Graph(inputs, tuple(map(output, self.results)), passed, self.tf32)


_guard = partial(TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _geometry(tensors: Any, scalars: Any, numbers: Any) -> Geometry:
    """A region's integers are sizes, or come from them, so they may vary too."""
    sizes = [n for shape, _, strides, _ in tensors for n in (*shape, *strides)]
    sizes += [number for number, _ in numbers if type(number) is int]
    others = (None if type(number) is int else text for number, text in numbers)
    ranks = tuple([len(shape) for shape, *_ in tensors])
    family = (*[(dtype, offset) for _, dtype, _, offset in tensors], *ranks, scalars, *others)
    return Geometry(family, ranks, sizes)


def _with_numbers(sizes: list[int], tensors: Any, scalars: Any, numbers: Any) -> tuple[Any, ...]:
    """The inverse of `_geometry`."""
    ranks = [len(shape) for shape, *_ in tensors]
    pairs, integers = zip(tensors, arrays(ranks), strict=True), iter(sizes[2 * sum(ranks) :])
    return (
        [(sizes[a], dtype, tuple(sizes[b]), offset) for (_, dtype, _, offset), (a, b) in pairs],
        scalars,
        [(next(integers) if type(number) is int else number, text) for number, text in numbers],
    )
