"""Dataclasses nest like tuples, unless they are hashable settings."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field

import numpy as np
import pytest

import refuse
from refuse.runtime import trees
from refuse.runtime.arguments import Arguments
from tests.support import assert_same

X = np.arange(4.0)


def traces():
    return refuse.cache_info().traces


OPTIONS = [{}, {"frozen": True}, {"slots": True}, {"kw_only": True}]


@pytest.mark.parametrize("options", OPTIONS, ids=repr)
def test_as_an_argument_and_a_result(options):
    @dataclass(**options)
    class State:
        w: np.ndarray
        rate: float
        parts: list

        def decayed(self):
            return self.w * self.rate

    @refuse.jit
    def step(state):
        return State(w=state.decayed(), rate=state.rate / 2, parts=[state.parts[0] + 1, "kept"])

    state, before = State(w=X, rate=0.5, parts=[X, "kept"]), traces()
    for _ in range(3):
        state = step(state)
    assert type(state) is State
    assert_same((state.w, state.parts[0]), (X / 64, X + 3))
    assert (state.rate, state.parts[1]) == (1 / 16, "kept")
    assert traces() == before + 1


@dataclass(frozen=True)
class Checked:
    w: np.ndarray
    total: np.ndarray = field(init=False)

    def __post_init__(self):
        assert np.asarray(self.w).min() >= 0
        object.__setattr__(self, "total", self.w.sum())
        object.__setattr__(self, "extra", self.w * 2)

    @functools.cached_property
    def half(self):
        return self.w / 2


def test_rebuilding_runs_none_of_its_code():
    fused = refuse.jit(lambda p: (p, p.half + p.total + p.extra))
    for w in (X, X + 1):
        same, y = fused(given := Checked(w))
        assert_same((same.w, same.extra, y), (w, w * 2, w * 2.5 + w.sum()))
        assert "half" not in vars(given)


@dataclass(frozen=True)
class Settings:
    rate: float
    sizes: tuple = (1, 2)


@dataclass
class Model:
    w: np.ndarray
    settings: Settings = Settings(4.0)


def test_trees():
    model = Model(X)
    assert trees.leaves(model)[1:] == [4.0, 1, 2]
    paths = trees.map_leaves(lambda _, path: path, model, "m")
    assert vars(paths) == {
        "w": "m.w",
        "settings": Settings("m.settings.rate", paths.settings.sizes),
    }
    structure = trees.Structure.of(model)
    assert structure == trees.Structure.of(Model(X + 1))
    assert structure.rebuilder()([1, 2, 3, 4]).settings == Settings(2, (3, 4))
    assert trees.leaves([spec := refuse.Spec(3, "f4"), Model]) == [spec, Model]


def test_hashable_settings_stay_a_constant():
    def fn(model):
        assert type(model.settings.rate).__name__ == "float"
        return model.w * math.sqrt(model.settings.rate), model.settings

    model = Model(X)
    y, settings = refuse.jit(fn)(model)
    assert_same(y, X * 2)
    assert settings is model.settings
    assert Arguments([model], {}).floats == []
    assert refuse.jit(lambda rate: Settings(rate * 2))(1.5) == Settings(3.0)


@dataclass
class Mutable:
    w: np.ndarray
    steps: int = 0


@pytest.mark.parametrize("change", ["p.w = p.w - 1", "p.steps += 1", "p.new = 1", "del p.w"])
def test_rebinding_a_field_is_refused(change):
    scope, given = {}, Mutable(X)
    exec(f"def fn(p): {change}", scope)
    with pytest.raises(refuse.RefuseError, match="a field of a dataclass"):
        refuse.jit(scope["fn"])(given)
    assert vars(given) == {"w": X, "steps": 0}


def test_writing_into_a_field():
    @refuse.jit
    def descend(p, g):
        p.w -= g

    descend(given := Mutable(X.copy()), X)
    assert not given.w.any()


@dataclass(unsafe_hash=True)
class Hashed:
    w: np.ndarray = field(compare=False)
    settings: object = field(compare=False, default=None)


@dataclass(eq=False)
class Unique:
    w: np.ndarray
    settings: object = None


@pytest.mark.parametrize("kind", [Mutable, Unique])
def test_one_that_is_met_twice_is_one_object(kind):
    def fn(layers, last):
        for layer in layers:
            layer.w += 1 if layer is last else 10

    fused, a, b = refuse.jit(fn), kind(X.copy()), kind(X.copy())
    fused([a, b, b], last=b)
    fused([a, b, a], last=a)
    assert_same((a.w, b.w), (X + 12, X + 12))


def test_one_that_is_hashed_by_identity_is_not_copied():
    known, other = Unique(X.copy(), Unique(X)), Unique(X.copy())
    scales = {known: 5}
    fused = refuse.jit(lambda p, x: p.w * scales.get(p, 1) + x * (p is known))
    assert_same((fused(other, X), fused(known, X)), (X, X * 6))
    assert_same(refuse.grad(lambda p: (p.w**2).sum())(other).w, X * 2)

    @refuse.jit
    def add(p):
        p.w += 1
        p.settings += 1

    other.settings = other.w
    add(other)
    assert_same(other.w, X + 2)


def test_comparing_a_copy_with_its_original_warns():
    known = Mutable(X)
    with pytest.warns(refuse.RefuseWarning, match="copy of an argument that may be known"):
        refuse.jit(lambda p: p.w * (p is known))(known)
    assert_same(refuse.jit(lambda p, x: p.w * x + known.w)(known, X + 1), X * (X + 2))


@pytest.mark.parametrize("kind", [Hashed, Unique])
def test_a_hashable_one_that_cannot_nest_is_an_object(kind):
    fused = refuse.jit(lambda x, model: x[: int(model.w[2])])
    model, looped = kind(X), kind(X)
    looped.settings = looped
    for _ in range(2):
        assert_same(fused(X, model), X[:2])
        assert_same(refuse.jit(lambda m, x: m.settings.w + x)(looped, X * 2), X * 3)


def test_the_object_of_a_method_does_not_nest():
    @dataclass
    class Fit:
        w: np.ndarray
        seen: set = field(default_factory=set)

        @refuse.jit
        def add(self, x):
            self.w += x
            return self

    fit = Fit(X.copy())
    assert fit.add(X).add(X) is fit
    assert_same(fit.w, X * 3)


def test_plans_take_them_and_files_do_not(tmp_path):
    fused, spec = refuse.jit(lambda p: p.w * 2), refuse.Spec(8, "float32")
    assert len(fused.plan(Mutable(spec)).kernels) == 1
    with pytest.raises(refuse.RefuseError, match="p is a Mutable, which a file cannot hold"):
        fused.export(tmp_path / "f", Mutable(spec), arch="cpu")
    with pytest.raises(refuse.RefuseError, match="result is a Mutable, which a file cannot hold"):
        refuse.jit(lambda x: Mutable(x * 2)).export(tmp_path / "f", spec, arch="cpu")
    assert not [*tmp_path.iterdir()]


def test_a_gradient_is_one_too():
    found = refuse.grad(lambda p: (p.half * p.total).sum())(Checked(X))
    assert_same((found.w, found.total, found.extra), (X * 0 + 3, np.float64(3), X * 0))


def test_the_functions_of_dataclasses():
    fused = refuse.jit(lambda p: (dataclasses.replace(p, w=-p.w), dataclasses.asdict(p)))
    replaced, items = fused(Mutable(X, 3))
    assert_same((replaced.w, items["w"]), (-X, X))
