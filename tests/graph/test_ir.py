"""Nodes and graphs, what `verify` rejects, and the facts in the table of ops."""

import dataclasses
import inspect
import operator

import numpy as np
import pytest

from refuse import ir, nn
from refuse.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, SHORT_NAMES, U8, is_float
from refuse.errors import ORIGIN, Origin, RangeError, ShapeError, located
from refuse.ops import OPS, PREDICATES, Trait, compute, identity
from tests.frontends.numpy.test_ufuncs import edge_values
from tests.support import assert_same
from tests.support.graphs import array, check_left_alone, check_pass, graph_of, traced
from tests.support.printing import assert_text, graph_text
from tests.support.verify import verify

# Operators

ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
BITWISE = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "right_shift": operator.rshift,
}


@pytest.mark.parametrize(("op", "apply"), (ARITHMETIC | BITWISE).items())
def test_an_operator_makes_its_op(op, apply):
    dtype = F16 if op in ARITHMETIC else U8
    x, y = array("x", 8, dtype=dtype), array("y", 8, dtype=dtype)
    node = apply(x, y)
    assert (node.op, node.operands, node.shape, node.dtype) == (op, (x, y), (8,), dtype)


@pytest.mark.parametrize("number", [3, 3.0, np.float64(3)])
@pytest.mark.parametrize(("op", "apply"), ARITHMETIC.items())
def test_a_number_keeps_its_side_and_takes_the_nodes_dtype(op, apply, number):
    x = array("x", 8, dtype=F16)
    golden = f"""
        x: f16[8] = input
        v0: f16[8] = {op}(x, f16(3.0))
        v1: f16[8] = {op}(f16(3.0), x)
        return v0
        return v1
    """
    assert_text(graph_text(graph_of(apply(x, number), apply(number, x))), golden)


def test_operands_are_expanded_unless_they_have_rank_0():
    column, row, scale = array("column", 4, 1), array("row", 8), array("scale")
    golden = """
        column: f32[4, 1] = input
        row: f32[8] = input
        scale: f32[] = input
        v0: f32[4, 8] = expand(column)
        v1: f32[4, 8] = expand(row)
        v2: f32[4, 8] = add(v0, v1)
        v3: f32[] = negative(scale)
        v4: f32[4, 8] = multiply(v2, v3)
        v5: bool[4, 8] = less(v4, f32(0.0))
        return v5
    """
    assert_text(graph_text(graph_of(ir.pointwise("less", (column + row) * -scale, 0))), golden)


def test_shapes_that_do_not_broadcast_are_an_error():
    with pytest.raises(ShapeError, match=r"broadcast together with shapes \(4, 8\) \(4,\)"):
        array("x", 4, 8) + array("y", 4)


def test_nodes_are_frozen_equal_only_to_themselves_and_have_no_order():
    x = array("x", 8)
    assert len({x, x, array("x", 8), x + 1, x + 1}) == 4
    with pytest.raises(TypeError):
        operator.lt(x, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        x.shape = (4,)


def test_a_constant_is_rounded_to_its_dtype():
    given = [(257, BF16), (1e6, F16), (2, BOOL), (-128, I8)]
    assert [repr(ir.constant(*pair).value) for pair in given] == ["256.0", "inf", "True", "-128"]


@pytest.mark.parametrize(("number", "dtype"), [(128, I8), (-1, U8), (np.nan, I32), (np.inf, I64)])
def test_a_number_that_no_integer_of_the_dtype_holds_is_an_error(number, dtype):
    with pytest.raises(RangeError, match=f"out of bounds for {dtype}"):
        ir.constant(number, dtype)


# Graphs


def test_a_graph_lists_what_its_outputs_need_with_operands_first():
    x, unused = array("x", 8), array("unused", 8)
    negated, _, squared = -x, x + unused, x * x
    total = squared + negated
    graph = ir.Graph((x, unused), (ir.Output(total), ir.Output(negated)))
    assert graph.nodes == graph.live == [x, negated, squared, total]
    assert graph.users == {x: [negated, squared, squared], negated: [total], squared: [total]}


def test_what_only_an_empty_output_needs_is_not_live():
    x = array("x", 8)
    negated, squared = -x, x * x
    empty = ir.Slice(squared, (0,), (1,), (0,))
    graph = graph_of(negated, empty)
    assert graph.nodes == [x, negated, squared, empty]
    assert (graph.results, graph.live, graph.users) == ({negated}, [x, negated], {x: [negated]})


def one_of_each_kind():
    x, scale, positions = array("x", 4, 4), ir.Scalar(F32), ir.Iota(4)
    views = ir.Permute(ir.Slice(ir.Reshape(x, (2, 8)), (1, 7), (-1, -2), (2, 4)), (1, 0))
    padded = ir.Pad(ir.Copy(views, aligned=True), (0, 1), (0, 0), ir.constant(7, F32))
    joined = ir.Concat((padded, ir.Reduce("maximum", x, (1,))), 1)
    product = ir.Matmul(ir.Scan("add", joined, 0), x * scale)
    picked = ir.Gather(product, (positions, positions))
    return ir.Expand(ir.Scatter("add", picked, positions, picked), (2, 4))


def test_a_rewrite_that_rebuilds_each_node_gives_an_equal_graph():
    node = one_of_each_kind()
    graph = graph_of(ir.Output(node, strides=(1, 2)), tf32=True)
    kinds = {kind for kind in vars(ir).values() if inspect.isclass(kind)}
    kinds = {kind for kind in kinds if issubclass(kind, ir.Node)} - {ir.Node, ir.View}
    assert set(map(type, graph.nodes)) == kinds
    check_left_alone(lambda graph: ir.rewrite(graph, ir.rebuilt), graph)
    kept = set(ir.rewrite(graph, ir.rebuilt).nodes) & set(graph.nodes)
    assert kept == {node for node in graph.nodes if not node.operands}


def test_a_rewrite_asks_once_for_each_node_and_passes_its_answer_on():
    x, asked = array("x", 8), []
    doubled = x + x
    graph = graph_of(doubled * doubled, ir.Output(doubled, overwrites=x))

    def rule(node, new):
        asked.append(node)
        return new(node.args[0]) * 2 if ir.is_op(node, "add") else ir.rebuilt(node, new)

    golden = """
        x: f32[8] = input
        v0: f32[8] = add(x, x)
        v1: f32[8] = multiply(v0, v0)
        return v1
        write v0 over x
        =>
        x: f32[8] = input
        v0: f32[8] = multiply(x, f32(2.0))
        v1: f32[8] = multiply(v0, v0)
        return v1
        write v0 over x
    """
    check_pass(lambda graph: ir.rewrite(graph, rule), graph, golden)
    assert asked == graph.nodes


def test_a_deep_graph_needs_no_deep_stack():
    node = array("x", 8)
    for _ in range(3000):
        node = -node
    assert len(ir.rewrite(graph_of(node), ir.rebuilt).nodes) == 3001


# Origins

FIRST, SECOND = Origin("model.py", 1), Origin("model.py", 2)


def test_a_node_has_the_innermost_origin_that_is_set_and_otherwise_none():
    x = array("x", 8)
    with located(FIRST):
        with located(SECOND):
            inner = -x
        outer = -x
    assert [node.origin for node in (x, inner, outer, -x)] == [None, SECOND, FIRST, None]


def test_what_a_rule_makes_has_the_origin_of_what_it_replaces():
    x = array("x", 8)
    with located(FIRST):
        inner = -x
    graph = graph_of(-inner)

    def rule(node, new):
        return x if node is x else 0 - new(*node.operands)

    with located(SECOND):
        result = ir.rewrite(graph, rule)
        assert ORIGIN.get() == SECOND
    assert [node.origin for node in result.nodes] == [None, FIRST, FIRST, None, None]


def test_the_numpy_front_end_gives_each_node_its_users_line():
    def fn(x):
        y = np.exp(x)
        y = y.var(1, keepdims=True) + x
        return nn.softmax(y)

    first = fn.__code__.co_firstlineno
    origins = [node.origin for node in traced(fn, (4, 8)).nodes if node.operands]
    lines = dict.fromkeys((origin.file, origin.line - first, origin.call) for origin in origins)
    assert list(lines) == [(__file__, 1, ""), (__file__, 2, ""), (__file__, 3, "softmax")]


# Bad graphs

X, INTEGERS, BOOLS = (array("x", 4, 4, dtype=dtype) for dtype in (F32, I32, BOOL))

BAD_NODES = {
    "operands of two shapes": lambda: ir.Pointwise("add", (X, array("y", 4)), F32),
    "too few operands": lambda: ir.Pointwise("add", (X,), F32),
    "a condition that is no bool": lambda: ir.Pointwise("where", (X, X, X), F32),
    "an axis that cannot grow": lambda: ir.Expand(X, (4, 8)),
    "another size": lambda: ir.Reshape(X, (15,)),
    "an axis twice": lambda: ir.Permute(X, (0, 0)),
    "a slice past the end": lambda: ir.Slice(X, (0, 2), (1, 2), (4, 2)),
    "a negative pad": lambda: ir.Pad(X, (0, -1), (0, 0), ir.constant(0, F32)),
    "a fill of another dtype": lambda: ir.Pad(X, (0, 1), (0, 0), ir.constant(0, F64)),
    "parts of two dtypes": lambda: ir.Concat((X, INTEGERS), 0),
    "too few indices": lambda: ir.Gather(X, (INTEGERS,)),
    "a reduction without an identity": lambda: ir.Reduce("subtract", X, (0,)),
    "unsorted axes": lambda: ir.Reduce("add", X, (1, 0)),
    "a scan without an identity": lambda: ir.Scan("divide", X, 0),
    "a product of two depths": lambda: ir.Matmul(X, array("y", 5, 4)),
}


@pytest.mark.parametrize("name", BAD_NODES)
def test_a_node_rejects(name):
    with pytest.raises(AssertionError):
        BAD_NODES[name]()


BAD_GRAPHS = {
    "an unknown dtype": graph_of(array("x", 4, dtype=np.complex64)),
    "an input that is not listed": ir.Graph((), (ir.Output(-X),)),
    "a scalar that is not listed": ir.Graph((X,), (ir.Output(X * ir.Scalar(F32)),)),
    "operands of two dtypes": graph_of(X + INTEGERS),
    "branches of two dtypes": graph_of(ir.Pointwise("where", (BOOLS, X, INTEGERS), F32)),
    "a result of another dtype": graph_of(ir.Pointwise("add", (X, X), F64)),
    "a sum that is a bool": graph_of(ir.Pointwise("add", (X, X), BOOL)),
    "a test that is no bool": graph_of(ir.Pointwise("less", (X, X), F32)),
    "bits of another size": graph_of(ir.Pointwise("bitcast", (X,), F64)),
    "a function of integers": graph_of(ir.pointwise("exp", INTEGERS)),
    "bits of floats": graph_of(X & X),
    "a sum of bools": graph_of(ir.Reduce("add", BOOLS, (0,))),
    "a scan of floats by gcd": graph_of(ir.Scan("gcd", X, 0)),
    "float indices": graph_of(ir.Gather(X, (INTEGERS, X))),
    "a product of bools": graph_of(ir.Matmul(BOOLS, BOOLS)),
}


@pytest.mark.parametrize("name", BAD_GRAPHS)
def test_verify_rejects(name):
    with pytest.raises(AssertionError):
        verify(BAD_GRAPHS[name])


# The table of ops

UFUNCS = [name for name in OPS if isinstance(getattr(np, name, None), np.ufunc)]
REDUCING = [name for name, op in OPS.items() if op.identity is not None]


def dtypes_of(name):
    kinds = OPS[name].kinds.replace("i", "iu")
    return [dtype for dtype in SHORT_NAMES if ("f" if is_float(dtype) else dtype.kind) in kinds]


def computed(name, *args):
    with np.errstate(all="ignore"):
        return compute(name, args, BOOL if name in PREDICATES else args[0].dtype)


def sign_changes(before, after):
    """Whether a number has the other sign afterwards. NaN has no sign worth keeping."""
    before, after = before.astype(F64), after.astype(F64)
    return bool((np.signbit(before) != np.signbit(after))[~np.isnan(before)].any())


@pytest.mark.parametrize("name", OPS)
def test_each_row_is_complete(name):
    op = OPS[name]
    assert name in UFUNCS or op.reference or name in ("where", "bitcast")
    assert op.kinds and set(op.kinds) <= set("bif")
    assert Trait.PREDICATE not in op.traits or Trait.DISCONTINUOUS in op.traits
    assert Trait.COMMUTATIVE not in op.traits or op.arity == 2
    assert Trait.APPROXIMABLE not in op.traits or "f" in op.kinds
    if op.identity is None:
        assert not op.reduction and Trait.DROPS_SIGN not in op.traits
    else:
        assert op.arity == 2 and Trait.PREDICATE not in op.traits


@pytest.mark.parametrize("name", UFUNCS)
def test_an_op_takes_and_gives_what_its_ufunc_does(name):
    ufunc = getattr(np, name)
    assert (ufunc.nin, ufunc.nout) == (OPS[name].arity, 1)
    for dtype in set(dtypes_of(name)) - {BF16}:  # ml_dtypes lacks some loops
        operands = (dtype, I32) if name == "ldexp" else (dtype,) * ufunc.nin
        result = BOOL if name in PREDICATES else U8 if name == "bitwise_count" else dtype
        assert ufunc.resolve_dtypes((*operands, None)) == (*operands, result)


@pytest.mark.parametrize("name", [name for name in OPS if Trait.COMMUTATIVE in OPS[name].traits])
def test_swapping_the_operands_of_a_commutative_op_changes_no_bit(name):
    for dtype in dtypes_of(name):
        values = edge_values(dtype)
        table = computed(name, values[:, None], values)
        assert table.tobytes() == table.T.tobytes(), dtype


@pytest.mark.parametrize("name", REDUCING)
def test_an_identity_changes_nothing_but_the_signs_that_its_row_admits(name):
    drops_sign = False
    for dtype in dtypes_of(name):
        values = edge_values(dtype)
        start = np.full(values.shape, identity(name, dtype), dtype)
        for result in (computed(name, start, values), computed(name, values, start)):
            assert_same(np.abs(result), np.abs(values), rtol=0)
            drops_sign |= sign_changes(values, result)
    assert drops_sign == (Trait.DROPS_SIGN in OPS[name].traits)


@pytest.mark.parametrize("name", REDUCING)
def test_an_op_that_reduces_may_be_grouped_and_ordered_in_any_way(name):
    for dtype in dtypes_of(name):
        values = edge_values(dtype)
        if is_float(dtype):  # without the sizes at which a partial result leaves the range
            values = np.array([-np.inf, -7, -0.0, 1, 2, 4, np.inf, np.nan], F64)
        a, b, c = np.ix_(values, values, values)
        result = computed(name, computed(name, a, b), c)
        assert_same(computed(name, a, computed(name, b, c)), result, rtol=1e-14)
        assert_same(computed(name, computed(name, c, a), b), result, rtol=1e-14)


@pytest.mark.parametrize("name", [name for name in OPS if OPS[name].reduction])
def test_a_reductions_name_is_numpys(name):
    values = np.array([2.0, 5.0, 3.0])
    assert getattr(np, OPS[name].reduction)(values) == getattr(np, name).reduce(values)
