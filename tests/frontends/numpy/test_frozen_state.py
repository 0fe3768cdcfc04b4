"""What tracing freezes is either still right at each call, or the user is told its name.

Any `RefuseWarning` that a test does not expect fails it.
"""

import array
import collections
import dataclasses
import functools
import gc
import itertools
import logging
import os
import random
import sys
import time
import tracemalloc
import types
import warnings
import weakref
from datetime import datetime
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import default_rng as make_generator

import refuse
from refuse.frontends.numpy import frozen

X = np.ones(3)
SCALE = 2.0
T = 5


def told(match):
    return pytest.warns(refuse.RefuseWarning, match=match)


# Random numbers


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_that_is_passed_captured_or_an_attribute(make):
    rng = make(0)
    holder = types.SimpleNamespace(noise={"source": make(1)})
    if make is not np.random.default_rng:  # which is traced
        with told("draws from generator only"):
            refuse.jit(lambda x, generator: x * generator.random())(X, make(2))
    with told("draws from rng only"):
        refuse.jit(lambda x: x * rng.random())(X)
    with told(r"draws from holder.noise\['source'\] only"):
        refuse.jit(lambda x: x * float(holder.noise["source"].random()))(X)


def dropout(x, seed=None):
    return x * np.random.default_rng(seed).random(3)


class Noise:
    def __init__(self):
        self.values = SHARED.random(3)


class Lazy:
    @functools.cached_property
    def generator(self):
        return np.random.default_rng(0)

    @functools.cached_property
    def weight(self):
        return np.ones(3)


SHARED, SEEDS, LAZY = np.random.default_rng(0), np.random.SeedSequence(0), Lazy()
DRAWS = {
    "np.random": [lambda x: x * np.random.rand(3)],
    "random": [lambda x: x * random.random()],
    "SHARED": [lambda x: x * Noise().values, lambda x: x * SHARED.spawn(1)[0].random()],
    "SEEDS": [lambda x: x * make_generator(SEEDS.spawn(1)[0]).random()],
    "LAZY.generator": [lambda x: x * LAZY.generator.random()],
    "the clock": [lambda x: x * time.time(), lambda x: x * datetime.now().second],
    "the system's entropy": [
        dropout,
        lambda x: x * make_generator().uniform(),
        lambda x: x * np.random.Generator(np.random.Philox()).random(),
        lambda x: x * random.Random().random(),
        lambda x: x * random.SystemRandom().random(),
        lambda x: x * os.urandom(1)[0],
    ],
}


@pytest.mark.parametrize(("name", "fn"), [(name, fn) for name in DRAWS for fn in DRAWS[name]])
def test_other_things_that_are_new_at_each_call(name, fn):
    with told(f"draws from {name} only"):
        refuse.jit(fn)(X)
    assert sys.getprofile() is None


def test_what_only_looks_like_a_draw():
    class Schedule:
        def time(self):
            return 2

    class Own(random.Random):
        pass

    def fn(x, noisy):
        logging.getLogger(__name__).warning("which reads the clock")
        return x * (make_generator().random() + own.random() if noisy else Schedule().time())

    own = Own(0)
    assert refuse.jit(fn)(X, False)[0] == 2
    assert refuse.jit(dropout)(X, 5).tolist() == dropout(X, 5).tolist()


def test_generators_that_change_nothing():
    unused = np.random.default_rng(0)

    @refuse.jit
    def seeded(x, noisy):
        return x * (unused if noisy else np.random.default_rng(1)).random()

    for _ in range(2):
        assert seeded(X, False)[0] == np.random.default_rng(1).random()
        unused.random()


# State that changes between calls


class Layer:
    gain = 1

    def __init__(self):
        self.weight, self.history = np.arange(3.0), []
        self.parts = [types.SimpleNamespace(bias=0.5)]

    @property
    def shift(self):
        return self.parts[0].bias

    @refuse.jit
    def forward(self, x):
        return x * np.asarray(self.weight) * self.gain + self.shift * SCALE


CHANGES = {
    "self.weight": ["layer.weight -= 0.5", "layer.weight[1] = 7", "layer.weight = X * 4"],
    "self.gain": ["layer.gain = 3", "layer.gain = 1.0"],
    r"self.parts\[0\].bias": ["layer.parts[0].bias = -0.5"],
    "self.parts": ["layer.parts.insert(0, layer.parts[0])", "layer.parts = None"],
}


@pytest.mark.parametrize(("name", "change"), [(k, x) for k in CHANGES for x in CHANGES[k]])
def test_an_attribute_that_changes(name, change):
    layer = Layer()
    first = layer.forward(X)
    exec(change, {"layer": layer, "X": X})
    with told(f"forward does not see that {name} changed") as caught:
        layer.forward(X)
    assert caught[0].filename == __file__
    assert layer.forward(X).tolist() == first.tolist()  # and it is said once


def test_changes_that_do_not_matter(monkeypatch):
    layer = Layer()
    layer.forward(X)
    layer.history.append(1)
    layer.weight, layer.parts = layer.weight.copy(), [types.SimpleNamespace(bias=0.25 * 2)]
    monkeypatch.setitem(globals(), "T", 6)
    assert layer.forward(X).tolist() == [1, 2, 3]


def test_each_name_is_told_of(monkeypatch):
    layer = Layer()
    layer.forward(X)
    layer.weight += 1
    with told("self.weight"):
        layer.forward(X)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with told("that SCALE changed"):
        layer.forward(X)


def test_a_warning_that_is_an_error_stays_one():
    layer = Layer()
    layer.forward(X)
    layer.weight += 1
    for _ in range(2):
        with pytest.raises(refuse.RefuseWarning):
            layer.forward(X)


def test_closures_helpers_and_defaults():
    options, activation = {"rate": 1.0}, np.tanh

    @functools.cache
    def unchanging():
        return 2

    @refuse.jit
    def inner(x, table=np.zeros(3)):  # noqa: B008
        return activation(x) * options["rate"] + table

    outer = refuse.jit(functools.partial(lambda k, x: inner(x) * unchanging() * k, 2))
    outer(X)
    options["rate"] = 0.5
    with told("that options changed"):
        outer(X)
    activation = np.exp
    with told("that activation changed"):
        outer(X)
    inner.__wrapped__.__defaults__[0][0] = 1
    with told(r"inner.__defaults__\[0\] changed"):
        outer(X)


def test_an_object_that_is_an_argument():
    class Settings:
        __slots__ = ("rate",)

    step, settings = refuse.jit(lambda x, given: x * getattr(given, "RATE".lower())), Settings()
    settings.rate = 1
    step(X, settings)
    settings.rate = 2
    with told("given.rate changed"):
        step(X, settings)


def test_a_captured_tensor():
    weight = pytest.importorskip("torch").ones(3)
    scaled = refuse.jit(lambda x: x * weight)
    scaled(X), scaled(X)
    weight.data += 1
    with told("weight changed"):
        scaled(X)


class Base:
    @classmethod
    def rate(cls):
        return cls.factor


class Derived(Base):
    __slots__ = ("__hidden",)
    factor = 1

    def __init__(self):
        self.__hidden = [1]

    def hidden(self):
        return self.__hidden


class Twice:
    def __init__(self, fn):
        functools.update_wrapper(self, fn)
        self.times = 2

    def __call__(self):
        return self.__wrapped__() * self.times


class Plain:
    def get(self):
        return 1


# How to make some state `s`, how to read a number from it, and a change that alters the number.
STATES = [
    ("Lazy()", "s.weight", "s.weight += 1"),
    ("Plain()", "getattr(s, 'scale', 1)", "s.scale = 2"),
    ("Plain()", "hasattr(s, 'bias')", "s.bias = 2"),
    ("Plain()", "s.get()", "s.get = lambda: 2"),
    ("type('Own', (Derived,), {})", "s.rate()", "s.factor = 2"),
    ("Derived()", "s.hidden()[0]", "s.hidden()[0] = 2"),
    ("Twice(lambda: 1)", "s()", "s.times = 3"),
    ("functools.update_wrapper(lambda: 1, types.SimpleNamespace(n=1))", "s.n", "s.n = 2"),
    ("{Derived()}", "max(x.hidden()[0] for x in s)", "[*s][0].hidden()[0] = 2"),
    ("{Derived(): 1}", "max(x.hidden()[0] for x in s)", "[*s][0].hidden()[0] = 2"),
    ("collections.UserDict(a=1)", "s['a']", "s['a'] = 2"),
    ("collections.ChainMap({}, {'a': 1})", "s['a']", "s.maps[1]['a'] = 2"),
    ("types.MappingProxyType(other := {'a': 1})", "s['a']", "other['a'] = 2"),
    ("array.array('d', [1])", "s[0]", "s[0] = 2"),
    ("bytearray(1)", "s[0]", "s[0] = 2"),
    ("np.zeros(2, 'f4,f4')[0]", "s[0]", "s[0] = 2"),
    ("Fraction(1, 2)", "float(s)", "s = Fraction(1, 3)"),
    ("np.poly1d([1, 2])", "s(2)", "s = np.poly1d([1, 3])"),
    ("np.ma.array([1, 2], mask=[0, 0])", "s.sum()", "s[0] = np.ma.masked"),
    ("sliding_window_view(other := np.ones(3), 2)", "s.sum()", "other += 1"),
    ("[other := Derived(), other]", "s[1].hidden()[0]", "s[1] = Derived(); s[1].hidden()[0] = 2"),
]


@pytest.mark.parametrize(("make", "read", "change"), STATES)
def test_wherever_a_number_is_kept(make, read, change):
    scope = dict(globals(), array=array, collections=collections, Fraction=Fraction)
    scope["sliding_window_view"] = sliding_window_view
    exec(f"s = {make}\nfn = lambda x: x * ({read})", scope)
    fused = refuse.jit(scope["fn"])
    first = fused(X)
    assert fused(X).tolist() == first.tolist() == scope["fn"](X).tolist()
    exec(change, scope)
    assert scope["fn"](X).tolist() != first.tolist()
    with told("does not see that"):
        fused(X)


def test_a_module_that_the_function_imports(monkeypatch):
    settings = types.ModuleType("settings_of_a_user")
    settings.rate = 1
    monkeypatch.setitem(sys.modules, settings.__name__, settings)

    @refuse.jit
    def scaled(x):
        import settings_of_a_user

        return x * settings_of_a_user.rate

    scaled(X)
    settings.rate = 2
    with told("settings_of_a_user.rate changed"):
        scaled(X)


def test_the_layers_of_a_pytorch_module():
    nn = pytest.importorskip("torch").nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])

        @refuse.jit
        def forward(self, x):
            for layer in self.layers:
                x = x @ layer.weight.detach().numpy()
            return x

    net = Net()
    net(X), net(X)
    net.layers[1].weight.data += 1
    with told(r"weight'\] changed"):
        net(X)


def test_a_busy_loop_compares_a_large_state_now_and_then(monkeypatch):
    clock, table = mock.Mock(**{"monotonic_ns.return_value": 0}), np.ones(1 << 20)
    monkeypatch.setattr(frozen, "time", clock)
    fused = refuse.jit(lambda x: x * table[:3])
    with mock.patch.object(frozen.Snapshot, "changes", return_value=[]) as changes:
        for _ in range(500):
            fused(X)
    assert 10 < changes.call_count < 20
    table[-1] = 2
    clock.monotonic_ns.return_value = 10**9
    with told("table changed"):
        fused(X)


def test_plans_keep_no_copy_of_what_they_watch():
    table = np.ones(1 << 20)
    fused = refuse.jit(lambda x: x * table[0])
    fused(X)
    tracemalloc.start()
    fused(X[:2])
    assert tracemalloc.get_traced_memory()[0] < table.nbytes / 2
    tracemalloc.stop()


def test_what_is_too_large_to_watch(monkeypatch):
    monkeypatch.setattr(frozen.snapshot, "MOST_COST", 1000)
    table, counter = np.arange(1000.0), itertools.count()
    with told("reads table only when it is traced"):
        refuse.jit(lambda x: x * table[:3])(X)
    with told("reads counter only"):
        refuse.jit(lambda x: x * sum(itertools.islice(counter, 1)))(X)
    table.flags.writeable = False
    assert refuse.jit(lambda x: x * table[:3])(X).tolist() == [0, 1, 2]


# State that the function changes


class Counter:
    steps, last = 0, None

    @refuse.jit
    def scaled(self, x):
        self.steps += 1
        return x * self.steps

    @refuse.jit
    def recurrent(self, x):
        self.last = x if self.last is None else self.last + x
        return self.last

    @refuse.jit
    def noting(self, x):
        self.seen = True
        return x


@pytest.mark.parametrize(
    ("method", "name"), [("scaled", "steps"), ("recurrent", "last"), ("noting", "seen")]
)
def test_an_attribute_that_the_function_sets(method, name):
    with told(f"{method} changes self.{name} only when it is traced"):
        getattr(Counter(), method)(X)


def test_other_side_effects():
    calls, log, total = 0, [], np.zeros(1)

    def noisy(x):
        nonlocal calls
        calls += 1
        log.append(x.shape)
        total[0] += 1
        return x

    with told("changes calls, log, total only"):
        refuse.jit(noisy)(X)


def test_watching_keeps_no_object_alive():
    layer = Layer()
    layer.parts[0].bias = np.ones(3)
    layer.parts[0].weight = layer
    layer.forward(X)
    gone = weakref.ref(layer), weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert [ref() for ref in gone] == [None, None]


def test_objects_that_are_awkward_to_look_at():
    class Lookup:
        def __getattr__(self, name):
            return {"rate": 2}[name]

    @dataclasses.dataclass
    class Node:
        weight: float
        after: object = None

    options, ring = Lookup(), Node(3.0)
    ring.after = ring
    with warnings.catch_warnings(action="error"):
        fused = refuse.jit(lambda x: x.sum() * options.rate * ring.after.after.weight)
        assert fused(X) == fused(X) == 18


def test_looking_runs_none_of_an_objects_code():
    class Growing(dict):
        def __getattr__(self, name):
            return self.setdefault(name, Growing())

    options = Growing(rate=2)
    assert refuse.jit(lambda x: x.sum() * options.rate)(X) == 6
    assert options == {"rate": 2}


def test_objects_that_all_link_to_each_other():
    nodes = [Plain() for _ in range(30)]
    for node in nodes:
        node.others, node.weight = list(nodes), 1
    fused = refuse.jit(lambda x: x * nodes[0].others[7].weight)
    assert fused(X).tolist() == fused(X).tolist() == [1, 1, 1]
    nodes[7].weight = 2
    with told(r"nodes\[7\].weight changed"):
        fused(X)


class Unlendable:
    __slots__ = ()

    def __dlpack__(self, **options):
        raise OSError


@pytest.mark.parametrize("thing", [Unlendable(), np.array([None])], ids=["lender", "objects"])
def test_what_cannot_be_looked_at_does_not_stop_the_call(thing):
    with told("reads thing only"):
        assert refuse.jit(lambda x: x * 2 if thing is not None else x)(X)[0] == 2


def test_oddities_that_the_function_never_uses():
    gone, odd = weakref.proxy(Plain()), Plain()
    vars(odd)[1] = 2
    fused = refuse.jit(lambda x, used: x * (gone.get() + getattr(odd, used) if used else 2))
    with warnings.catch_warnings(action="ignore"):
        assert fused(X, "")[0] == fused(X, "")[0] == 2


def test_looking_adds_no_key_to_a_defaultdict():
    cells = collections.defaultdict(list, {(0, 0): [1]})
    fused = refuse.jit(lambda x: x * len(cells))
    fused(X)
    cells[1, 1] = cells.pop((0, 0))
    with told(r"cells\[\(0, 0\)\]"):
        fused(X)
    assert list(cells) == [(1, 1)]


def test_getattr_opens_no_more_than_it_can_read():
    options, inner = types.SimpleNamespace(epoch=0), refuse.jit(lambda x: x * 2)
    fused = refuse.jit(lambda x, name: getattr(np, name)(inner(x)) * getattr(options, "scale", 1))
    fused(X, "abs")
    options.epoch += 1
    inner(X)
    assert fused(X, "abs")[0] == 2


def test_a_cached_property_of_an_equal_argument():
    @dataclasses.dataclass(frozen=True)
    class Head:
        size: int
        scale = functools.cached_property(lambda self: self.size**-0.5)

    fused = refuse.jit(lambda x, head: x * head.scale)
    assert fused(X, Head(4))[0] == fused(X, Head(4))[0] == 0.5


def test_two_generators_of_one_name():
    def noise(rng):
        return lambda: rng.random()

    used, unused = noise(make_generator(0)), noise(make_generator(1))
    for fn in (lambda x: x * (used() or unused()), lambda x: x * (unused() or used())):
        with told("draws from rng"):
            refuse.jit(fn)(X)


def test_the_methods_of_a_named_tuple():
    class Weights(collections.namedtuple("Weights", "w")):
        def apply(self, x):
            return x * self.w * SHARED.random()

    with told("draws from SHARED"):
        refuse.jit(lambda x, weights: weights.apply(x))(X, Weights(X))


def test_a_pytorch_module_is_watched_for_what_it_reads():
    nn = pytest.importorskip("torch").nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(3, 3)

        def forward(self, x):
            return x * 2 if self.training else x

    fused = refuse.jit(net := Net())
    fused(X)
    net.unused.weight.data += 1
    fused(X)
    net.eval()
    with told("training changed"):
        fused(X)
