"""Finding the plan for a call of a jitted function, and compiling one if there is none.

A call's key is made from its arguments. To that come the floats whose values a trace has read, and
the arrays that it has read from attributes.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from refuse import ir
from refuse.errors import ArgumentError, DTypeError, UnsupportedError
from refuse.frontends.numpy.advice import warn_of_promoted_products
from refuse.frontends.numpy.attempts import Attempts, TraceFunction
from refuse.frontends.numpy.calls import Invocation
from refuse.frontends.numpy.frozen import Snapshot, Watch
from refuse.frontends.numpy.readers import Readers
from refuse.frontends.numpy.tracing import is_traced
from refuse.jitting.plans import Entry, Options, PlanCache, Source
from refuse.jitting.variants import Load
from refuse.runtime import trees
from refuse.runtime.arguments import Arguments, is_hashable, is_whole
from refuse.runtime.arrays.spec import Spec
from refuse.runtime.call import Call, as_constant, choose_device
from refuse.runtime.executable import Executable
from refuse.runtime.function import Function
from refuse.sizes.formulas import Values
from refuse.sizes.region import Region
from refuse.sizes.template import Geometry

T = TypeVar("T")


class Loaded(NamedTuple):
    function: Function
    state: Snapshot  # what tracing has frozen
    specialized: tuple[int, ...]  # the float arguments whose values it has read


class _Prepared(NamedTuple):
    given: Arguments
    entry: Entry[Loaded]
    is_warm: bool  # the plan was there before, so its state is yet to be checked


class Dispatcher:
    """The plans of one function, and the way from a call to the one that serves it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        device: str | None,
        options: Options,
        tf32: bool,
        keep_bfloat16: bool,
    ) -> None:
        self.fn, self.name, self.device = fn, getattr(fn, "__name__", "function"), device
        self._tf32, self._keep_bfloat16 = tf32, keep_bfloat16
        advise = partial(warn_of_promoted_products, told=set())
        self.plans: PlanCache[Loaded] = PlanCache(options, advise=advise)
        self.watch = Watch(fn, self.name)
        self.readers = Readers()
        self.unkeyed = 0  # 1 for the method of a single object, which is then no part of the key
        self._guards: list[tuple[int, ...]] = []  # each set of floats that a trace has read
        self._is_constant: Callable[[Any], bool] = is_whole  # of a dataclass

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            given = Arguments(args[self.unkeyed :], kwargs, self._is_constant)
            entry = self.find(given) or self._find_held(given, args)
        except (ArgumentError, DTypeError):  # which comes again, unless a dataclass is to blame
            entry = None
        else:
            if not (entry or self.readers.known) and (resized := self._resize(given, args)):
                return resized.loaded.function.run(given)
        if entry is None:
            given, entry, is_warm = self.nested_or_whole(self._prepare, args, kwargs)
            if not is_warm:
                return entry.loaded.function.run(given)
        function, state, _ = entry.loaded
        self.watch.check(state, self._roots(given, args))
        return function.run(given)

    # Finding a plan

    def find(self, given: Arguments) -> Entry[Loaded] | None:
        """The plan that has served these very shapes before."""
        key = tuple(given.key)
        try:
            found = self.plans.get(key)
        except TypeError as error:
            check_has_data(given)
            message = f"an argument that is no array is a constant, and must be hashable: {error}"
            hint = "pass it as a tuple, list or dict, or capture it"
            raise DTypeError(message, hint=hint) from None
        if found is None:
            for floats in self._guards:
                if floats[-1] < len(given.floats):
                    found = found or self.plans.get((key, floats, given.bits(floats)))
        return found

    def find_variant(self, given: Arguments, geometry: Geometry) -> Entry[Loaded] | None:
        """A variant that was traced for other sizes, and serves these too."""
        return self.plans.find(geometry, partial(_resized, given))

    def geometry(self, given: Arguments) -> Geometry:
        """Calls share a variant only if they agree on each float that a trace has read."""
        read = [k for floats in self._guards for k in floats if k < len(given.floats)]
        return given.geometry((*read, given.bits(read)) if read else None)

    def _keep(self, given: Arguments, entry: Entry[Loaded]) -> Entry[Loaded]:
        key, floats = tuple(given.key), entry.loaded.specialized
        return self.plans.put((key, floats, given.bits(floats)) if floats else key, entry)

    def _resize(self, given: Arguments, args: tuple[Any, ...]) -> Entry[Loaded] | None:
        """A variant, now kept under this key too, unless what it froze has changed since."""
        known, geometry = self._guards, self.geometry(given)
        entry = self.find_variant(given, geometry)
        if entry is None or known is not self._guards:  # another thread has added a guard
            return None
        if entry.loaded.state.changes(self._roots(given, args)):
            self.plans.forget(geometry)
            return None
        return self._keep(given, entry)

    def _find_held(self, given: Arguments, args: tuple[Any, ...]) -> Entry[Loaded] | None:
        """The plan that read attributes when these arguments last came. It adds them to `given`."""
        reader = self.readers.last.get(tuple(given.key))
        is_read = reader and reader.extend(given, self._roots(given, args))
        return self.find(given) if is_read else None

    def _roots(self, given: Arguments, args: tuple[Any, ...]) -> list[Any]:
        """As `Invocation.roots`, for a warm call, which makes no invocation."""
        return [self.fn, *args[: self.unkeyed], *given.objects]

    # Making a plan

    def invocation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        options = self._tf32, self._keep_bfloat16, self._is_constant, self.unkeyed
        return Invocation(self.fn, self.name, args, kwargs, *options)

    def nested_or_whole(
        self, work: Callable[[Invocation], T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> T:
        """If hashable dataclasses of arrays fail as nests, they may still work as plain objects."""
        call = self.invocation(args, kwargs)
        try:
            return work(call)
        except Exception as error:
            whole = replace(call, is_constant=is_hashable)
            with suppress(Exception):
                records = (x for _, x in whole.leaves[self.unkeyed :] if trees.is_record(x))
                if not isinstance(error, Warning) and not all(map(call.is_constant, records)):
                    found = work(whole)
                    self._is_constant = is_hashable
                    return found
            raise

    def _prepare(self, call: Invocation) -> _Prepared:
        if found := self._recall(call):
            return found
        check_has_data(call.arguments())
        device = choose_device(self.device, *arrays_and_names(call))
        with self.plans.lock:
            return self._recall(call) or self.settled(call, device, self._compile, is_watched=True)

    def _recall(self, call: Invocation) -> _Prepared | None:
        for reader, given in self.readers.readings(call):
            warm = self.find(given)
            if entry := warm or self._resize(given, call.args):
                self.readers.note(call, reader)
                return _Prepared(given, entry, is_warm=warm is not None)
        return None

    def _compile(self, call: Invocation, device: str | None, trace: TraceFunction) -> _Prepared:
        assert device is not None
        reader, given = self.readers.of_loan(call)
        attributes = len(given.arrays) - len(call.arguments().arrays)

        def translate(numbers: list[int], region: Region | None) -> tuple[ir.Graph, Load]:
            traced, state = trace(numbers, region)
            if traced.specialized and traced.specialized not in self._guards:
                self._guards = [*self._guards, traced.specialized]

            recorded = None
            if _is_recorded(given):
                from refuse.frontends.numpy.autograd import Recorded

                recorded = Recorded(traced.graph, given.arrays, self.plans)

            def load(executable: Executable, ref: Callable[[Any], Any]) -> Loaded:
                constants = [as_constant(array, device) for array in traced.captured]
                convention = traced.convention.with_slots(partial(map, ref))
                make = partial(Call, executable, device, given.arrays, constants, attributes)
                run: Any = recorded.load(make) if recorded else make()
                return Loaded(Function(run, convention), state, traced.specialized)

            return (recorded or traced).graph, load

        source = Source(self.geometry(given), [name for name, _ in call.arrays], device, translate)
        if _is_recorded(given):  # its backward pass will be made for these sizes alone
            entry = self.plans.fixed(*translate([], None), device)
        else:
            entry = self.plans.compile(source, partial(_resized, given))
        self.readers.note(call, reader)
        return _Prepared(given, self._keep(given, entry), is_warm=False)

    def settled(
        self,
        call: Invocation,
        device: str | None,
        work: Callable[[Invocation, str | None, TraceFunction], T],
        is_watched: bool = False,
    ) -> T:
        """`work`, once it is known which attributes the call takes as arguments."""
        may_move = self.device is None and device in (None, "cpu")
        return Attempts(call, self.watch, is_watched).with_arguments(device, may_move, work)


def arrays_and_names(call: Invocation) -> tuple[list[Any], list[str]]:
    """Those of its arrays that are no Specs."""
    real = [(name, x) for name, x in call.arrays if not isinstance(x, Spec)]
    return Arguments([x for _, x in real], {}).arrays, [name for name, _ in real]


def _is_recorded(given: Arguments) -> bool:
    """Whether PyTorch's autograd wants a gradient from this call."""
    torch = sys.modules.get("refuse.runtime.arrays.pytorch")
    return torch is not None and any(map(torch.is_recorded, given.arrays))


def _resized(given: Arguments, variant: Loaded, values: Values) -> Loaded:
    return Loaded(variant.function.resized(values, given.arrays), *variant[1:])


def check_has_data(given: Arguments) -> None:
    for part in given.objects:
        if isinstance(part, Spec):
            raise ArgumentError("a Spec holds no data to compute with", hint="pass it to .plan()")
        if is_traced(part):
            raise UnsupportedError("a traced value was used outside the jitted call that made it")
