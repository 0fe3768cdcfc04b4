"""The modes of `torch.compile`: a replayed CUDA graph gives what a plain run would."""

import pytest

import refuse
from tests.support.pytorch import assert_close, gradients, kernels, recorded, torch, twins

nn = torch.nn
gpu = pytest.mark.gpu


def in_mode(function, mode="reduce-overhead", **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="refuse", mode=mode, fullgraph=True, **settings)


def replays(report):
    _, found, count = str(report).partition("CUDA graphs replayed: ")
    return int(count) if found else 0


def randn(*shape):
    return torch.randn(*shape, device="cuda")


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_each_mode_runs(mode, place):
    fused, x = (
        in_mode(lambda x: x.softmax(0).sort().values, mode),
        torch.randn(99, 70, device=place),
    )
    for _ in range(3):
        y, report = recorded(fused, x)
        assert_close(y, x.softmax(0).sort().values)
    assert replays(report) == (place == "cuda" and "no-" not in mode)
    assert len(kernels(report)) >= 1 and len(report.fallbacks) == 1


@gpu
def test_arguments_may_move_and_results_may_be_kept():
    def function(x, wide):
        y = (x @ x.T).relu() + wide.sum()
        return y, y[1:].T, x[0], 3

    fused, memory = in_mode(function), randn(999)
    calls = [(memory[k : k + 48].view(6, 8), randn(5, 1).expand(5, 4)) for k in [0, 4, 1, 8, 5, 9]]
    results, report = recorded(lambda: [fused(*args) for args in calls])
    assert_close(results, [function(*args) for args in calls], check_stride=True)
    assert replays(report) == 4
    y, part, row, _ = results[-1]
    assert (part.data_ptr(), row.data_ptr()) == (y[1].data_ptr(), calls[-1][0].data_ptr())


@gpu
def test_written_arguments_and_swapped_parameters():
    def step(layer, total, x):
        total += layer(x).sum()

    fused, layers = in_mode(step), [nn.Linear(4, 4, device="cuda") for _ in range(2)]
    eager, ours = twins([randn(()) for _ in range(3)])
    with torch.no_grad(), refuse.pytorch.Report() as report:
        for k in range(24):
            layer, x = layers[k % 2], randn(4)
            layer.weight.mul_(1.1)
            fused(layer, ours[k % 3], x)
            step(layer, eager[k % 3], x)
    assert_close(ours, eager)
    assert replays(report) == 18


@gpu
def test_new_shapes_and_numbers():
    def function(x, n, scale):
        return x.roll(n, 0).cumsum(1) * scale

    fused = in_mode(function, dynamic=True)
    calls = [(randn(5 + k % 3, 9), 2 + k % 2, 0.5 * (1 + k % 2)) for k in range(18)]
    results, report = recorded(lambda: [fused(*args) for args in calls])
    assert_close(results, [function(*args) for args in calls])
    assert replays(report) == 12


@gpu
@pytest.mark.parametrize("waiting", [1, 3, 20])
def test_training_with_forward_passes_that_wait_for_their_backward_ones(waiting):
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 8)
    eager, ours = twins(nn.Sequential(*layers).cuda())

    def train(run, model):
        torch.manual_seed(0)
        history = []
        for _ in range(5):
            model.zero_grad()
            results = [run(randn(16, 8)) for _ in range(waiting)]
            sum(y.square().mean() for y in results).backward()
            history.append((results, gradients(model)))
        return history, dict(model.named_buffers())

    actual, report = recorded(train, in_mode(ours), ours)
    assert_close(actual, train(eager, eager))
    assert replays(report) >= 6


@gpu
def test_other_streams_and_an_outer_capture():
    fused, x = in_mode(lambda x: x.softmax(-1).cumsum(0)), randn(64, 64)
    for stream in [torch.cuda.current_stream(), torch.cuda.Stream()] * 3:
        with torch.cuda.stream(stream):
            assert_close(fused(x), x.softmax(-1).cumsum(0))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fused(x)
    x.normal_()
    graph.replay()
    assert_close(y, x.softmax(-1).cumsum(0))


@gpu
def test_a_tensor_that_is_given_other_memory_is_not_replayed():
    def step(x):
        x.data = x.data + 1

    fused, x = in_mode(step), torch.zeros(9, device="cuda")
    with pytest.warns(refuse.RefuseWarning, match="moves a tensor"):
        for _ in range(9):
            fused(x)
    assert x.tolist() == [9] * 9


@torch.library.custom_op("refuse_tests::waits", mutates_args=[])
def waits(x: torch.Tensor) -> torch.Tensor:
    return x + x.sum().item()


waits.register_fake(torch.empty_like)


@gpu
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: (x * 2).cpu().sin().cuda(), "works on the CPU"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond runs on the host"),
        (lambda x: torch.linalg.eigvalsh(x @ x.T), "eigh cannot be recorded"),
        (lambda x: torch.fft.rfft(x).conj(), "more than its memory"),
        (lambda x: waits(x * 2) + 1, "recording it failed"),
    ],
)
def test_what_cannot_be_replayed_warns_and_runs(function, reason):
    fused = in_mode(function)
    with pytest.warns(refuse.RefuseWarning, match=reason):
        for x in (randn(4, 4) for _ in range(4)):
            assert_close(fused(x), function(x))
    later = in_mode(lambda x: x + torch.rand_like(x))  # a failed capture has left nothing amiss
    assert replays(recorded(lambda: [later(x) for _ in range(3)])[1]) == 2


@gpu
def test_transformers_generates_with_a_static_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 101}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    torch.manual_seed(0)
    model, prompt = transformers.LlamaForCausalLM(config).cuda().eval(), torch.arange(3, 9).cuda()
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    expected = model.generate(prompt[None], **settings)
    torch.compiler.reset()
    settings["compile_config"] = transformers.CompileConfig(backend="refuse")
    actual, report = recorded(
        model.generate, prompt[None], cache_implementation="static", **settings
    )
    assert actual.tolist() == expected.tolist()
    assert replays(report) >= 8


def test_a_recording_is_found_by_the_sign_of_a_zero_or_a_nan():
    from refuse.frontends.torch.cuda_graphs import _number_key

    numbers = [0.0, -0.0, float("nan"), -float("nan")]
    assert len({_number_key(torch.tensor(x)) for x in numbers}) == 4
