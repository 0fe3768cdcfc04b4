"""What tracing freezes is either still right at each call, or the user is told its name.

Any `RefuseWarning` that a test does not expect fails it.
"""

import dataclasses
import functools
import gc
import itertools
import random
import time
import types
import warnings
import weakref

import numpy as np
import pytest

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
    with told("draws from generator only"):
        refuse.jit(lambda x, generator: x * generator.random())(X, make(2))
    with told("draws from rng only"):
        refuse.jit(lambda x: x * rng.random())(X)
    with told(r"draws from holder.noise\['source'\] only"):
        refuse.jit(lambda x: x * holder.noise["source"].random())(X)


DRAWS = {
    "np.random": lambda x: x * np.random.rand(3),
    "random": lambda x: x * random.random(),
    r"default_rng\(\)": lambda x: x * np.random.default_rng().random(3),
    r"time\(\)": lambda x: x * time.time(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_other_things_that_are_new_at_each_call(name):
    with told(f"draws from {name} only"):
        refuse.jit(DRAWS[name])(X)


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
        return x * self.weight.T * self.gain + self.shift * SCALE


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


def test_what_is_too_large_to_watch(monkeypatch):
    monkeypatch.setattr(frozen, "MOST_BYTES_ON_HOST", 1000)
    table, counter = np.arange(1000.0), itertools.count()
    with told("reads table only when it is traced"):
        refuse.jit(lambda x: x * table[:3])(X)
    with told("reads counter only"):
        refuse.jit(lambda x: x * next(counter))(X)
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
