"""What `torch.compile(backend="refuse")` promises besides the right values of single ops."""

import weakref

import pytest

import refuse
from refuse.jitting.plans import PlanCache
from tests.support.pytorch import (
    assert_close,
    check,
    check_training,
    compiled,
    kernels,
    left_to_pytorch,
    recorded,
    torch,
    twins,
)

nn, F = torch.nn, torch.nn.functional


# What is ours, and what is PyTorch's


def test_the_report_names_each_op_left_to_pytorch_and_why(place):
    def function(x, w):
        y = F.conv1d(x.sin(), w).softmax(-1)
        return y.sort().values * 2

    report = check(function, torch.randn(2, 3, 9, device=place), torch.randn(4, 3, 2, device=place))
    assert report.fallbacks == {
        ("aten.convolution.default", "refuse has no convolutions"): 1,
        ("aten.sort.default", "refuse does not sort"): 1,
    }
    assert len(kernels(report)) == 3
    assert "1 x aten.sort.default: refuse does not sort" in str(report)
    assert "conv1d(x.sin(), w).softmax(-1)" in list(report.plans)[1].explain()


def test_a_jitted_function_is_a_graph_break():
    jitted, x = refuse.jit(lambda x: x + 1, device="sim"), torch.ones(4)
    torch.compiler.reset()
    assert_close(torch.compile(lambda x: jitted(x * 2) * 3, backend="eager")(x), x * 9)


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_jitted_method_is_a_graph_break():
    class Layer(nn.Module):
        @refuse.jit(device="sim")
        def shifted(self, x):
            return x + 1

        def forward(self, x):
            return self.shifted(x * 2) * 3

    torch.compiler.reset()
    assert_close(torch.compile(Layer(), backend="eager")(torch.ones(4)), torch.ones(4) * 9)


def test_dropout_draws_the_same_numbers_as_in_eager(place):
    model = nn.Sequential(nn.Tanh(), nn.Dropout(0.3), nn.GELU())
    report = check_training(model, torch.randn(8, 16, device=place))
    assert {reason for _, reason in report.fallbacks} <= {
        "random numbers come from PyTorch's generator",
        "it only allocates",
    }


def test_types_that_refuse_lacks_stay_with_pytorch(place):
    report = check(lambda x: (torch.fft.fft(x * 2) * 3).abs() + 1, torch.randn(8, device=place))
    assert ("aten.mul.Tensor", "refuse has no torch.complex64") in report.fallbacks
    assert len(kernels(report)) == 2


def test_bytes_that_are_viewed_as_truth_values_keep_their_bits(place):
    x = torch.tensor([0, 2, 255], dtype=torch.uint8, device=place)
    check(lambda x: (x + 0).view(torch.bool).view(torch.uint8) + 0, x)


def test_control_flow_and_sizes_that_depend_on_data(place):
    def function(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,))
        return (y[y > 0.3] * 2).exp()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(function, torch.randn(20, device=place))


def test_the_bodies_of_loops_branches_and_nested_regions_are_compiled(place):
    layer = torch.compiler.nested_compile_region(lambda x: x.softmax(0) * 2)

    def function(x):
        def body(k, y):
            return k + 1, torch.cond(k == 1, lambda y: y.exp() + 1, lambda y: y.sin() - 1, (y,))

        start = torch.zeros((), dtype=torch.int64, device=place)
        return torch.while_loop(lambda k, y: k < 3, body, (start, layer(layer(x))))[1]

    x = torch.randn(9, device=place)
    actual, report = recorded(compiled(function), x)
    assert_close(actual, (((x.softmax(0) * 2).softmax(0) * 2).sin() - 1).exp().add(1).sin() - 1)
    names = " ".join(kernel.name for kernel in kernels(report))
    assert (names.count("sin"), names.count("max")) == (2, 2)
    assert {why for _, why in report.fallbacks} == {"it only calls its bodies, which are compiled"}


def test_a_custom_op_that_writes_into_its_argument(place):
    @torch.library.custom_op(f"refuse_tests::double_{place}", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x):
        before = x.sin()
        double(x)
        return before + x

    check(function, torch.randn(9, device=place))


def test_gradients_see_a_buffer_as_it_was_before_it_was_overwritten(place):
    def function(w, u):
        y = w * u.clone()
        u.add_(1)
        return y

    w, u = torch.ones(3, device=place, requires_grad=True), torch.zeros(3, device=place)
    compiled(function)(w, u).sum().backward()
    assert (w.grad.tolist(), u.tolist()) == ([0] * 3, [1] * 3)
    model = torch.nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    check_training(model, torch.randn(2, 4, device=place))


def test_regions_are_compiled_together_before_their_first_call(place, monkeypatch):
    ahead, original = [], PlanCache.fixed

    def compile_region(cache, graph, load, device, planned=None):
        ahead.append(planned is not None)
        return original(cache, graph, load, device, planned)

    monkeypatch.setattr(PlanCache, "fixed", compile_region)
    model = nn.Sequential(nn.LayerNorm(23), nn.Linear(23, 29), nn.Softplus())
    check_training(model, torch.randn(7, 23, device=place))
    assert len(ahead) > 2 and all(ahead)


def test_arguments_that_come_to_overlap(place):
    def function(a, b):
        a.copy_(b * 2)

    fused, x = compiled(function), torch.ones(4001, device=place)
    fused(torch.ones(4000, device=place), torch.ones(4000, device=place))
    fused(x[1:], x[:-1])
    assert x.tolist() == [1] + [2] * 4000


def test_a_write_to_a_slice_leaves_the_rest_alone():
    def function(cache, new):
        cache[:, 5] = new

    cache, new = torch.zeros(4, 500, 16), torch.ones(4, 16)
    _, report = recorded(compiled(function), cache, new)
    assert cache.sum() == cache[:, 5].sum() == new.sum()
    assert sum(plan.bytes_moved for plan in report.plans) <= 3 * new.nbytes


def test_activation_checkpoints(place):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    model = Checkpointed(nn.Linear(8, 8), nn.Dropout(0.5), nn.SiLU())
    check_training(model, torch.randn(4, 8, device=place))


def test_products_fuse_with_what_follows_on_the_simulated_gpu():
    a, b, bias = (torch.randn(*shape).bfloat16() for shape in [(64, 32), (64, 32), (64,)])

    def function(a, b, bias):
        return F.relu(F.linear(a, b, bias))

    report = check(function, a, b, bias, tolerance=1e-2, products="all", device="sim")
    assert [kernel.scheduler for kernel in kernels(report)] == ["matmul (wgmma)"]


@pytest.mark.parametrize(
    ("channels", "window", "layout"),
    [
        (1, 2, torch.contiguous_format),
        (3, (4, 2), torch.channels_last),
        (3, 3, torch.contiguous_format),
    ],
)
def test_a_convolution_without_overlaps_is_a_product(channels, window, layout, place):
    model = nn.Conv2d(channels, 16, window, window).to(torch.float16, memory_format=layout)
    x = torch.randn(2, channels, 9, 7, device=place).to(torch.float16, memory_format=layout)
    report = check_training(model, x, tolerance=2e-2, device="sim")
    assert left_to_pytorch(report) <= {"mm", "addmm"}


def test_such_a_product_is_no_view(place):
    def function(x, weight, position):
        with torch.no_grad():
            y = F.conv2d(x, weight, stride=2)
        y += position
        return y

    shapes = [(1, 3, 4, 4), (8, 3, 2, 2), (2, 2)]
    args = [torch.randn(x, device=place).half().requires_grad_() for x in shapes]
    assert_close(compiled(function, device="sim")(*args), function(*args), 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d])
def test_the_bias_of_a_convolution_joins_what_follows(layer):
    model = nn.Sequential(layer(4, 6, 3, groups=2), nn.Tanh())
    x = torch.randn(2, 4, *[5] * len(model[0].kernel_size), device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        forward, backward = check_training(model, x).plans
    assert "add" in forward.kernels[0].name and any("sum" in x.name for x in backward.kernels)


def test_products_share_one_aligned_copy_of_a_misaligned_argument():
    def function(x, a, b):
        return x @ a, x.T @ b

    x, a, b = (torch.randn(shape).bfloat16() / 8 for shape in [(16, 601), (601, 16), (16, 16)])
    report = check(function, x, a, b, tolerance=1e-2, products="all", device="sim")
    assert [kernel.scheduler for kernel in kernels(report)][1:] == ["matmul (wgmma)"] * 2


@pytest.mark.gpu
def test_a_product_is_ours_if_it_fuses_or_is_misaligned():
    def function(x, w, odd):
        return x @ w, F.gelu(x @ w.T), x @ odd

    shapes = [(256, 64), (64, 64), (64, 129)]
    args = [torch.randn(shape, device="cuda").bfloat16() / 4 for shape in shapes]
    report = check(function, *args, tolerance=1e-2)
    assert report.fallbacks == {("aten.mm.default", "the product has nothing to fuse with"): 1}


@pytest.mark.gpu
@pytest.mark.parametrize("allowed", [False, True])
def test_allow_tf32(allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
    a, b = torch.randn(2, 256, 256, device="cuda")
    y, report = recorded(compiled(lambda a, b: (a @ b.T).relu(), products="all"), a, b)
    exact = (a.double() @ b.double().T).relu()
    error = (y - exact).norm() / exact.norm()
    assert 1e-5 < error < 2e-3 if allowed else error < 1e-6
    assert not report.fallbacks


@pytest.mark.parametrize("settings", [{"mode": "fastest"}, {"options": {"products": "some"}}])
def test_unknown_settings_are_refused(settings):
    torch.compiler.reset()
    with pytest.raises(Exception, match="refuse has no mode|unknown option products='some'"):
        torch.compile(lambda x: x + 1, backend="refuse", **settings)(torch.ones(1))


def test_an_index_out_of_range_raises():
    lookup = compiled(lambda index, table: F.embedding(index, table))
    for index in (5, -1):
        with pytest.raises(IndexError):
            lookup(torch.tensor([index]), torch.ones(5, 2))


# Layout, aliasing and mutation


def test_results_have_eager_strides(place):
    def function(x):
        y = x.permute(2, 0, 1) * 2
        return y, y.sum(1), y.contiguous(), (y + 1)[::2, None], y[:1].exp().expand(5, -1, -1)

    check(function, torch.randn(2, 3, 4, device=place))


def test_results_alias_what_they_alias_in_eager(place):
    def function(x):
        y = x + 1
        return x[1:].T, y, y.view(-1), y.clone(), x + 1, x.clone()

    x = torch.randn(3, 4, device=place)
    owners = [y.untyped_storage().data_ptr() for y in (x, *compiled(function)(x))]
    assert [owners.index(owner) for owner in owners] == [0, 0, 2, 2, 4, 5, 6]


def shifted(x, y):
    x[1:] += x[:-1].clone()
    return x * y


def transposed(x, y):
    before = x.sum(0)
    x.copy_(x.T * 2 + y)
    return before


def swapped(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return x[0]


def read_by_pytorch(x, y):
    ordered = x.T.sort().values
    x.mul_(y)
    y[0] = ordered[1]
    return ordered + x


@pytest.mark.parametrize("function", [shifted, transposed, swapped, read_by_pytorch])
def test_writing_into_arguments(function, place):
    check(function, *torch.randn(2, 40, 40, device=place))


def test_writing_into_one_of_two_overlapping_arguments(place):
    def function(a, b):
        a.mul_(2)
        return b + 1

    eager, ours = twins(torch.randn(50, device=place))
    actual = compiled(function)(ours[:40], ours[10:])
    assert_close((actual, ours), (function(eager[:40], eager[10:]), eager))
    assert ours._version > 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_norms_keep_their_running_statistics_and_layout(layout, place):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True))
    x = torch.randn(3, 4, 5, 6, device=place).to(memory_format=layout)
    assert not check_training(model, x).fallbacks


def test_group_norm_returns_its_statistics(place):
    def function(x, weight, bias):
        return torch.native_group_norm(x, weight, bias, 2, 6, 5, 3, 1e-5)

    report = check(function, torch.randn(2, 6, 5, device=place), *torch.randn(2, 6, device=place))
    assert len(kernels(report)) == 1
    assert not report.fallbacks


@pytest.mark.gpu
def test_tensors_on_two_devices():
    def function(x, scale):
        return (x * (scale + 1)).cpu().exp(), scale.cuda() + x

    check(function, torch.randn(9, device="cuda"), torch.tensor(0.5))


@pytest.mark.gpu
def test_cuda_graphs_and_other_streams():
    function, x = compiled(lambda x: x.softmax(-1).cumsum(0)), torch.randn(64, 64, device="cuda")
    function(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(x)
    x.normal_()
    graph.replay()
    assert_close(y, x.softmax(-1).cumsum(0))


# Training


def test_autocast(place):
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast(place, torch.bfloat16):
                return super().forward(x)

    model = Mixed(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16))
    check_training(model, torch.randn(4, 16, device=place), tolerance=3e-2)


def test_dynamic_sizes_share_one_graph_and_few_kernels(place):
    def function(x, scale):
        return F.layer_norm(x.flatten(0, 1)[1:], (8,)) * scale / x.shape[1]

    dynamic, counts = compiled(function, dynamic=True), []
    for n in range(33, 41):
        x = torch.randn(3, n, 8, device=place, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = dynamic(x, n / 7), function(x, n / 7)
        assert_close(*[(y, torch.autograd.grad(y, x, y.detach().cos())) for y in results])
        counts.append(refuse.cache_info())
    assert counts[-1] == counts[-4]


def test_a_growing_sequence_is_seldom_planned(place):
    def function(q, keys, cache):
        keys = torch.cat([cache, keys], 1)
        position = torch.arange(keys.shape[1], device=q.device)
        scores = q @ keys.mT / keys.shape[1] ** 0.5 - 0.1 * position
        return scores.softmax(-1) @ keys, keys.view(2, -1).mean(1), keys[:, -1] * keys.shape[1]

    dynamic, planned = compiled(function, dynamic=True), []
    q, keys = torch.randn(2, 2, 1, 8, device=place)
    for n in range(36, 56):
        cache, before = torch.randn(2, n, 8, device=place), refuse.cache_info().traces
        assert_close(dynamic(q, keys, cache), function(q, keys, cache))
        planned.append(refuse.cache_info().traces > before)
    assert not any(planned[-8:])


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimizer_step(foreach, place):
    models = twins(nn.Linear(5, 3, device=place))
    eager, ours = (torch.optim.AdamW(x.parameters(), lr=0.1, foreach=foreach) for x in models)
    torch.compiler.reset()
    step = torch.compile(ours.step, backend="refuse")
    for _ in range(3):
        for pair in zip(*(model.parameters() for model in models), strict=True):
            pair[0].grad, pair[1].grad = twins(torch.randn_like(pair[0]))
        eager.step()
        _, report = recorded(step)
    assert_close(*(model.state_dict() for model in models))
    assert report.plans
    assert not left_to_pytorch(report)


def test_saved_tensors_are_freed_as_the_backward_pass_goes(place):
    saved, alive = [], []

    @torch.library.custom_op(f"refuse_tests::watch_{place}", mutates_args=[])
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(each() is not None for each in saved))
        return x.clone()

    watch.register_fake(torch.empty_like)
    watch.register_autograd(lambda context, grad: watch(grad))

    def function(x):
        for _ in range(4):
            x = watch(x).sin()
        return x.sum()

    y = compiled(function)(torch.randn(99, device=place, requires_grad=True))
    saved += [weakref.ref(x.untyped_storage()) for x in y.grad_fn.saved_tensors]
    alive.clear()
    y.backward()
    assert alive == [3, 2, 1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("p", [0, 1, 2, 3, 0.5, -1.5, float("inf"), -float("inf")])
def test_distances_of_any_order_fuse(p, dtype, place):
    def distances(anchor, near, far):
        gap = F.pairwise_distance(anchor, near, p) - F.pairwise_distance(anchor, far, p)
        return gap, torch.dist(anchor, far, p)

    def step(function):
        leaves = [x.clone().requires_grad_(p != 0) for x in data]  # a count has no gradient
        results = function(*leaves)
        if p:
            sum(y.sum() for y in results).backward()
        return results, [x.grad for x in leaves]

    whole = torch.stack([torch.randperm(48) for _ in range(3)]).view(3, 6, 8)
    data = ((whole + 48 * torch.arange(3).view(3, 1, 1)) / 64).to(place, dtype)  # exact differences
    actual, report = recorded(step, compiled(distances))
    assert_close(actual, step(distances), 1e-4 if dtype == torch.float32 else 0.1)
    assert not report.fallbacks


def test_a_triplet_loss_reads_its_anchor_once(place):
    def loss(*rows):
        return F.triplet_margin_loss(*rows, reduction="none")

    assert len(kernels(check(loss, *torch.randn(3, 64, 256, device=place)))) == 1


EXTREMES = {
    "farthest": lambda a, b: F.pairwise_distance(a, b, torch.inf),
    "nearest": lambda a, b: F.pairwise_distance(a, b, -torch.inf),
    "amax": lambda a, b: (a - b).T.amax(0),
    "dist": lambda a, b: torch.dist(a, b, torch.inf),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_the_gradient_of_an_extreme_finds_its_element_again(name, place):
    def loss(a, scale, b):
        scaled = a * scale  # with two users here and one in the backward pass, where it may fuse
        return EXTREMES[name](scaled, b).sum() + scaled.sum() + (b * b).sum()

    fused = compiled(loss)
    for _ in range(8):
        leaves = [torch.randn(64, 32, device=place, requires_grad=True) for _ in range(3)]
        ours, theirs = (torch.autograd.grad(f(*leaves), leaves) for f in (fused, loss))
        assert_close(ours, theirs)
