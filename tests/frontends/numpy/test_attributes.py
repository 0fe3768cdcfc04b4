"""The arrays in an object's attributes are read at each call and written in place.

Any `RefuseWarning` that a test does not expect fails it.
"""

import collections
import copy
import functools
import gc
import pickle
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest

import refuse
from refuse import driver
from tests.support import assert_same

X, IDS = np.arange(4.0), np.array([3, 0, 0, 1])


def told(match):
    return pytest.warns(refuse.RefuseWarning, match=match)


def traces():
    return refuse.cache_info().traces


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Model:
    def __init__(self):
        self.table, self.cache = X * 10, np.zeros((2, 4))
        self.layers = [Thing(w=X + 1), Thing(w=X + 2)]

    def __call__(self, ids):
        x = self.table[ids]
        for layer in self.layers:
            x = x * layer.w
        self.cache[0] += x
        return x

    forward = refuse.jit(__call__)


def through_a_global(model):
    scope = {"model": model}
    return refuse.jit(eval("lambda ids: model(ids)", scope))


WAYS = {
    "method": lambda model: model.forward,
    "bound": lambda model: refuse.jit(model.__call__),
    "callable": refuse.jit,
    "argument": lambda model: functools.partial(refuse.jit(lambda m, ids: m(ids)), model),
    "closure": lambda model: refuse.jit(lambda ids: model(ids)),
    "global": through_a_global,
}


@pytest.mark.parametrize("way", WAYS)
def test_each_call_reads_and_writes_them(way):
    model, twin = Model(), Model()
    fused, before, attributes = WAYS[way](model), traces(), dict(vars(model))
    assert_same(fused(IDS), twin(IDS))
    assert all(vars(model)[name] is x for name, x in attributes.items())
    for change in ("m.table += 1", "m.layers[1].w = X * 3", "m.layers[0] = Thing(w=-X)"):
        for each in (model, twin):
            exec(change, globals(), {"m": each})
        assert_same((fused(IDS), model.cache), (twin(IDS), twin.cache))
    assert traces() == before + 1


def test_other_shapes_and_dtypes():
    model = Model()
    for n in (5, 6, 7, 9):
        model.table, before = np.arange(float(n)), traces()
        assert_same(model.forward(IDS), model(IDS))
    assert traces() == before  # a variant serves
    model.table = np.arange(4, dtype=np.int8)
    assert_same(model.forward(IDS), model(IDS))


class Slotted:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w


Pair = collections.namedtuple("Pair", "w other")

PLACES = [
    ("Slotted(w)", "s.w"),
    ("types.SimpleNamespace(a=Thing(w=w))", "s.a.w"),
    ("Thing(a=(1, (w, 2)))", "s.a[1][0]"),
    ("Thing(a=Pair(w, 2))", "s.a.w"),
    ("Thing(a={'k': [w]})", "s.a['k'][0]"),
    ("Thing(a=collections.OrderedDict(k=w))", "s.a['k']"),
    ("Thing(a=collections.deque([w]))", "s.a[0]"),
    ("type('Own', (), {'w': w})()", "s.w"),
    ("[Thing(w=w)]", "getattr(s[0], 'W'.lower())"),
]


@pytest.mark.parametrize(("make", "read"), PLACES)
def test_wherever_an_array_is_kept(make, read):
    scope = dict(globals(), w=(w := X.copy()))
    exec(f"s = {make}\ndef fn(ids):\n  {read}[...] += 1\n  return {read}[ids]", scope)
    fused = refuse.jit(scope["fn"])
    for n in (1, 2):
        assert_same(fused(IDS), IDS + float(n))
    assert eval(read, scope) is w


def test_one_array_that_is_reached_twice():
    plain = X.copy()
    model = Thing(a=plain, b=plain)

    @refuse.jit
    def fn(x):
        model.a += 1
        return model.b + x + plain

    assert_same(fn(X), 3 * X + 2)
    assert_same(fn(plain), 3 * X + 6)
    model.b = X.copy()
    assert_same(fn(X), 3 * X + 3)
    model.b = model.a
    assert_same(fn(X), 3 * X + 8)


def test_one_object_that_is_reached_twice():
    model = Model()
    model.layers = [model.layers[0]] * 2
    model.forward(IDS)
    model.layers[1] = Thing(w=X)
    assert_same(model.forward(IDS), model(IDS))


@pytest.mark.parametrize(("key", "nest"), [("w", lambda w: {"w": w}), (0, lambda w: [w])])
def test_an_argument_that_is_an_attribute_too(key, nest):
    model = Thing(params=nest(X.copy()))

    def loss(params, x):
        return (params[key] * x + model.params[key]).sum()

    @refuse.jit
    def step(params, x):
        model.params[key] -= refuse.grad(loss)(params, x)[key]
        return params[key] + x

    assert_same(step(model.params, X + 5), X)
    assert_same(step(nest(X * 7), X), X * 8)
    assert_same(step(model.params, X), -5 - X)
    assert_same(model.params[key], -5 - 2 * X)


def test_an_array_that_is_known_by_its_id():
    model = Thing(params=[X.copy(), X.copy()])
    model.rates = {id(model.params[0]): 5}
    fused = refuse.jit(lambda x: sum(x * p * model.rates.get(id(p), 1) for p in model.params))
    assert_same(fused(X), X * X * 6)
    model.params[1] += 1
    assert_same(fused(X), X * X * 6 + X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda m, x: [x[s : s + 3] for s in m.starts],
        lambda m, x: x[m.at + 1 : m.at + 3],
        lambda m, x: x[m.at - 3 : m.at - 1],
        lambda m, x: x[0] + np.bincount(m.starts, minlength=2),
    ],
)
def test_integers_that_decide_a_length(fn):
    model = Thing(starts=np.array([0, 3]), at=np.array(2))
    assert_same(refuse.jit(fn)(model, X), fn(model, X))


@pytest.mark.parametrize("step", [0, 1])
def test_a_position_that_advances_stays_traced(step):
    model, before = Thing(cache=np.zeros((4, 3)), at=np.array(0)), traces()

    @refuse.jit
    def fn(x):
        model.cache[:, model.at : model.at + 1] = x[:, None]
        if step:
            model.at += 1

    for k in range(3):
        fn(X * k)
        model.at += 1 - step
    assert_same(model.cache, np.outer(X, range(3)))
    assert traces() == before + 1


def test_an_array_that_gives_only_its_shape():
    model = Thing(w=np.ones(3), view=None)
    fused = refuse.jit(lambda x: x * len(model.w))
    for n in (3, 5):
        model.w = np.ones(n)
        assert_same(fused(X), X * n)
    assert len(fused.plan(X).kernels) == 1


def test_an_array_that_comes_and_goes():
    model, before = Thing(), traces()
    fused = refuse.jit(lambda x: x if model.bias is None else x + model.bias)
    for model.bias in (-X, None, X * 2, None):  # noqa: B020
        assert_same(fused(X), fused.__wrapped__(X))
    assert traces() == before + 2


def test_what_is_returned():
    model = Thing(a=X.copy(), b=X.copy(), parts=[X.copy()])

    @refuse.jit
    def fn():
        model.b += 1
        return model.b, model.parts, model.a.ndim

    fn()
    model.parts[0] += 1
    b, (part,), _ = fn()
    assert b is model.b
    assert_same(part, X + 1)


def caught(value):
    try:
        return float(value[1])
    except TypeError:
        return 0


NEEDS = [
    "2 if m.n[1] else 3",
    "int(m.n[1])",
    "np.asarray(m.n)",
    "np.ones(m.n[1]).sum()",
    "np.median(m.n * 2)",
    "m.n.tobytes()[8]",
    "len(memoryview(m.n))",
    "x[m.n > 1] @ m.w[:2]",
    "x[m.n > 1][0]",
    "X[m.n]",
    "caught(m.n)",
    "len(str(m.n))",
]


@pytest.mark.parametrize("use", NEEDS)
def test_an_array_whose_values_are_needed_stays_a_constant(use):
    m = Thing(n=np.arange(4), w=X.copy(), total=np.zeros(4))
    scope = dict(globals(), m=m)
    exec(f"def fn(x, ids):\n  m.total += 1\n  return m.w[ids] * ({use})", scope)
    fused = refuse.jit(scope["fn"])
    for _ in range(2):
        m.w += 1
        assert_same(fused(X, IDS), scope["fn"](X, IDS))
    assert_same(m.total, np.full(4, 4.0))
    m.n[3] = 1
    with told("that m.n changed"):
        fused(X, IDS)


def test_a_result_whose_shape_an_attribute_decides():
    model = Thing(mask=X > 1, w=X.copy())
    assert_same(refuse.jit(lambda ids: model.w[ids][model.mask])(IDS), X[IDS][2:])


def test_indices_are_not_needed():
    model = Thing(order=IDS.copy(), at=np.array(0), log=np.zeros(4))

    @refuse.jit
    def fn(x):
        model.log[model.at] = x[model.order][0]
        model.at += 1

    fn(X)
    model.order[0] = 2
    fn(X)
    assert model.log.tolist() == [3, 2, 0, 0]


def test_many_layers_that_need_a_value_take_few_traces():
    model, before = Thing(layers=[Thing(n=np.array(1)) for _ in range(30)]), traces()
    assert_same(refuse.jit(lambda x: x * sum(int(each.n) for each in model.layers))(X), X * 30)
    assert traces() < before + 6


def test_what_no_kernel_can_take_stays_a_constant():
    model = Thing(z=X + 1j, fixed=types.MappingProxyType({"w": X.copy()}))
    fused = refuse.jit(lambda x: x * model.z.real + model.fixed["w"])
    assert_same(fused(X), X * X + X)
    model.fixed["w"][0] = 1
    with told(r"model.fixed\['w'\] changed"):
        fused(X)


def test_an_array_that_is_needed_and_written_names_both_lines():
    model = Thing(w=X.copy())

    def fn(x):
        if model.w.any():
            model.w[...] = x

    with pytest.raises(refuse.RefuseError, match=r"model.w stayed constant.*a truth value"):
        refuse.jit(fn)(X)


def test_an_error_leaves_the_objects_as_they_were():
    model = Thing(w=X.copy(), pair=(X.copy(), 1), steps=0, log=[])
    before = dict(vars(model))

    def fn(x):
        model.w += 1
        model.steps += 1
        model.log.append(x)
        model.new = x
        return model.pair[0] + x[:3]

    with pytest.raises(ValueError, match="broadcast"):
        refuse.jit(fn)(X)
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is x for name, x in before.items())
    assert_same((model.w, len(model.log)), (X, 0))


REBINDINGS = [
    "m.w = m.w - x",
    "m.parts[0] = m.parts[0] - x",
    "m.parts = [p - x for p in m.parts]",
    "m.pair = (m.pair[0] + x,)",
]


@pytest.mark.parametrize("line", REBINDINGS)
def test_replacing_an_array_with_what_is_computed_from_it(line):
    m = Thing(w=X.copy(), parts=[X.copy()], pair=(X.copy(),))
    scope = {"m": m}
    exec(f"def fn(x): {line}", scope)
    with pytest.raises(refuse.RefuseError, match=r"m\.\w+ is set to a new traced value"):
        refuse.jit(scope["fn"])(X)
    assert {type(x) for x in (m.w, m.parts[0], m.pair[0])} == {np.ndarray}


def test_no_tracer_is_left_in_an_attribute():
    model = Thing(last=X, log=[1])

    def fn(x):
        model.last, model.new = x + 1, {"x": x}
        model.log.append(x)
        return x * 2

    with told("changes model.last, model.new, model.log only when it is traced"):
        assert_same(refuse.jit(fn)(X + 1), X * 2 + 2)
    assert vars(model) == {"last": X, "log": [1]}


def test_a_cached_property_is_filled_from_constants():
    class Lazy(Thing):
        double = functools.cached_property(lambda self: self.w * 2)

    model = Lazy(w=X)
    assert_same(refuse.jit(lambda x: x + model.double)(X), X * 3)
    assert type(model.double) is np.ndarray


def test_a_generator():
    model, rng = Thing(rng=np.random.default_rng(1)), np.random.default_rng(1)
    held = refuse.jit(lambda x: x * model.rng.random(4))
    passed = refuse.jit(lambda x, rng: x * rng.random(4))
    for _ in range(2):
        assert_same(held(X), passed(X, rng))
    with told("draws from model.rng only"):
        refuse.jit(lambda x: x if model.rng.random() < 2 else -x)(X)


def test_a_read_only_mask_is_a_formula_until_it_is_replaced():
    def mask(k):
        found = np.tri(32, k=k, dtype=bool)
        found.flags.writeable = False
        return found

    model, x = Thing(mask=mask(0)), np.ones((32, 32), np.float32)
    fused = refuse.jit(lambda x: np.where(model.mask, x, 0))
    assert fused.plan(x).min_bytes == 2 * x.nbytes
    for k in (0, 3):
        model.mask = mask(k)
        assert_same(fused(x), x * model.mask)
    assert_same(refuse.jit(lambda ids: model.mask[ids])(IDS), model.mask[IDS])


def test_tensors():
    torch = pytest.importorskip("torch")
    model = Thing(w=torch.arange(4.0), square=torch.arange(4.0).reshape(2, 2))

    @refuse.jit
    def fn(ids):
        model.w += 1
        return model.w[ids], model.square.transpose(0, 1) + 0

    fn(torch.tensor(IDS))
    y, turned = fn(torch.tensor(IDS))
    assert (y.tolist(), turned.tolist()) == ((IDS + 2).tolist(), [[0, 2], [1, 3]])
    linear = torch.nn.Linear(4, 1, bias=False)
    fused = refuse.jit(lambda ids: linear.weight[0, ids])
    with torch.no_grad():
        fused(IDS)
        linear.weight.fill_(2)
        assert fused(IDS).tolist() == [2] * 4
    with pytest.raises(refuse.RefuseError, match="requires grad"):
        fused(IDS)


def check_mixed_devices(device):
    x = X.astype(np.float32)
    model = Thing(w=refuse.to_device(x, device), host=x.copy(), count=x * 0, wide=X / 7)

    @refuse.jit
    def fn(x):
        model.w += x
        model.count += 1
        return model.w * model.host + (model.wide * 7).astype(np.float32)

    assert_same(fn(refuse.to_device(x, device)).numpy(), 2 * x * x + x)
    model.host += 1
    assert_same(fn(refuse.to_device(x, device)).numpy(), 3 * x * (x + 1) + x)
    assert_same((fn(x), model.count), (4 * x * (x + 1) + x, x * 0 + 3))
    assert isinstance(refuse.jit(lambda: model.w * 2)(), refuse.DeviceArray)


def test_the_host_and_a_gpu(cu):
    check_mixed_devices("cuda")


@pytest.mark.webgpu
def test_the_host_and_webgpu():
    check_mixed_devices("webgpu")


@pytest.mark.parametrize("is_writable", [True, False])
def test_an_array_on_the_host_is_sent_only_when_it_has_changed(cu, is_writable):
    model, x = Thing(w=X.copy()), refuse.to_device(X)
    model.w.flags.writeable = is_writable
    fused = refuse.jit(lambda x: x * model.w)
    fused(x)
    with mock.patch.object(driver.Device, "upload", side_effect=AssertionError):
        assert_same(fused(x).numpy(), X * X)
    model.w = X + 1
    assert_same(fused(x).numpy(), X * (X + 1))


def test_a_gradient_step():
    model = Thing(w=X.copy(), target=X * 2)

    @refuse.jit
    def step(rate):
        model.w -= rate * refuse.grad(lambda w: ((w - model.target) ** 2).sum())(model.w)

    step(0.25), step(0.25)
    assert_same(model.w, X * 1.75)


def test_plan_profile_force_and_pickle():
    model = Model()
    model.forward.plan(refuse.Spec(4, "int64"))
    cold = model.forward.plan(IDS).explain()
    assert model.forward.profile(IDS).kernels
    assert not model.cache.any()
    expected = copy.deepcopy(model)(IDS)
    for fused in (model.forward, model.forward.force(), pickle.loads(pickle.dumps(model.forward))):
        assert_same(fused(IDS), expected)
    assert model.forward.plan(IDS).explain() == cold


def test_a_file_holds_them_as_constants(tmp_path):
    model, ids = Model(), refuse.Spec(refuse.Dim("n", max=8, min=2), "int64")
    model.table = (X * 10)[::-1]
    fused = refuse.jit(lambda ids: model.table[ids] * int(model.layers[0].w[1]))
    assert fused.plan(ids).kernels
    fused.export(tmp_path / "f", ids, arch="cpu")
    assert_same(refuse.load(tmp_path / "f")(IDS), model.table[IDS] * 2)
    with pytest.raises(refuse.RefuseError, match=r"writes into self\.cache"):
        model.forward.export(tmp_path / "f", IDS, arch="cpu")


def test_a_call_waits_while_another_thread_traces():
    model, inside, results = Thing(w=X), threading.Event(), []
    warm = refuse.jit(lambda x: x * model.w)
    warm(X)
    other = threading.Thread(target=lambda: results.append(inside.wait() and warm(X)))
    other.start()

    @functools.cache  # which hides it from the watch
    def pause():
        inside.set()
        other.join(0.1)

    refuse.jit(lambda x: (pause(), x + model.w))(X)
    other.join()
    assert_same(results[0], X * X)


def test_plans_keep_no_array_alive():
    model = Model()
    model.forward(IDS)
    gone, model.table = weakref.ref(model.table), X
    gc.collect()
    assert gone() is None
