"""What a call would run, for `plan` and `profile`. Asking changes nothing for later calls."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from refuse import ir, sizes as sz
from refuse.compile import Schedule
from refuse.errors import DTypeError
from refuse.explain import Plan
from refuse.explain.profile import Profile, profile
from refuse.frontends import geometry_of, template_of
from refuse.frontends.numpy.attempts import Attempts, TraceFunction
from refuse.frontends.numpy.calls import Invocation
from refuse.frontends.numpy.dispatcher import Dispatcher, arrays_and_names, check_has_data
from refuse.jitting.backends import target_named
from refuse.jitting.plans import Source
from refuse.jitting.variants import largest_variant
from refuse.kernel.target import H100
from refuse.runtime.arguments import Arguments, is_hashable
from refuse.runtime.call import choose_device
from refuse.runtime.function import Convention
from refuse.sizes.region import Region


class _Preview(NamedTuple):
    plan: Schedule
    device: str
    given: Arguments
    constants: Sequence[Any]
    convention: Convention


def device_of(dispatcher: Dispatcher, call: Invocation) -> str | None:
    """Where a call would run: nowhere, if only Specs could say."""
    arrays, names = arrays_and_names(call)
    device = choose_device(dispatcher.device, arrays, names)
    is_known = dispatcher.device or device != "cpu" or len(arrays) == len(call.arrays)
    return device if is_known else None


def plan_of(dispatcher: Dispatcher, arch: str | None, call: Invocation) -> Plan:
    plans = dispatcher.plans
    device = None if arch else device_of(dispatcher, call)
    template = template_of(call.inputs)

    def planner(device: str | None) -> Callable[[ir.Graph], Schedule]:
        target = plans.emitter(device).target if device else target_named(arch or H100.arch)
        return partial(plans.schedule_for, target=target)

    def fixed(call: Invocation, device: str | None, trace: TraceFunction) -> Schedule:
        if device and not arch:
            return _to_be_compiled(dispatcher, call, device, trace).plan
        schedule = planner(None)
        traced, _ = trace([], None)
        return schedule(traced.graph)

    def largest(trace: TraceFunction) -> Schedule:
        return largest_variant(template, partial(_graph_of, trace), planner(device))

    if template.dims:
        schedule = Attempts(call, dispatcher.watch, is_watched=False).with_constants(largest)
    elif device and (known := _already_compiled(dispatcher, call)):
        schedule = known.plan
    else:
        schedule = dispatcher.settled(call, device, fixed)
    return Plan(call.name, schedule)


def profile_of(dispatcher: Dispatcher, call: Invocation) -> Profile:
    check_has_data(call.arguments())
    device = device_of(dispatcher, call)
    found = _already_compiled(dispatcher, call)
    if found is None:
        found = dispatcher.settled(call, device, partial(_to_be_compiled, dispatcher))
    inputs = [*found.given.arrays, *found.constants]
    scalars = found.convention.scalars(copy.deepcopy(found.given.floats))  # generators stay still
    dynamic = dispatcher.plans.options.dynamic
    return profile(call.name, found.plan, found.device, inputs, scalars, dynamic)


def _already_compiled(dispatcher: Dispatcher, call: Invocation) -> _Preview | None:
    with suppress(DTypeError):  # a constant that is no key can still be planned for
        for _, given in dispatcher.readers.readings(call):
            entry = dispatcher.find(given)
            entry = entry or dispatcher.find_variant(given, dispatcher.geometry(given))
            if entry:
                function, plan = entry.loaded.function, dispatcher.plans.review(entry)
                constants = function.call.program.constants
                return _Preview(plan, entry.device, given, constants, function.convention)
    return None


def _to_be_compiled(
    dispatcher: Dispatcher, call: Invocation, device: str | None, trace: TraceFunction
) -> _Preview:
    assert device is not None
    _, given = dispatcher.readers.of_loan(call)
    has_specs = len(given.arrays) != len(call.arrays)
    if has_specs or not is_hashable(tuple(given.key)):
        geometry = geometry_of(call.inputs)
    else:
        geometry = dispatcher.geometry(given)
    source = Source(geometry, [name for name, _ in call.arrays], device, partial(_graph_of, trace))
    plan, traced = dispatcher.plans.preview(source)
    numbers = partial(map, lambda slot: int(slot) if sz.varies(slot) else slot)
    return _Preview(plan, device, given, traced.captured, traced.convention.with_slots(numbers))


def _graph_of(
    trace: TraceFunction, numbers: list[int], region: Region | None
) -> tuple[ir.Graph, Any]:
    traced, _ = trace(numbers, region)
    return traced.graph, traced
