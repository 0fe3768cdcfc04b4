"""Taking a function through a series of calls that have Specs for arrays, so that nothing runs."""

import refuse
from refuse.frontends import geometry_of
from refuse.jitting.plans import PlanCache, Source


def dry_run(fn, calls, emitter):
    """Compile as `jit` would. Returns the plan of each call, with its own numbers."""
    cache, entries = PlanCache(), []
    cache.emitter = lambda device: emitter
    for specs in calls:
        call = refuse.jit(fn)._dispatcher.invocation(tuple(specs), {})

        def translate(numbers, region, call=call):
            return call.trace(numbers, region).graph, lambda executable, ref: None

        geometry = geometry_of(call.inputs)
        source = Source(geometry, [x.name for x in call.inputs], "dry", translate)
        entries.append(cache.find(geometry, _as_it_is) or cache.compile(source, _as_it_is))
    return map(cache.review, entries)


def _as_it_is(loaded, values):
    return loaded
