"""What the tests of the PyTorch back end share. Importing it skips them if PyTorch is missing."""

import copy

import pytest

torch = pytest.importorskip("torch")

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

if "refuse" not in torch.compiler.list_backends():  # a checkout that pip has not installed
    from refuse.pytorch import backend

    torch._dynamo.register_backend(backend, "refuse")


def compiled(function, dynamic=False, **options):
    """With no memory of earlier tests, and in one graph, so that nothing runs in eager unseen."""
    torch.compiler.reset()
    settings = {"fullgraph": True, "dynamic": dynamic, "options": options or None}
    return torch.compile(function, backend="refuse", **settings)


def recorded(function, *args, **kwargs):
    """The function's result, and the report of what it ran."""
    from refuse.pytorch import Report

    with Report() as report:
        return function(*args, **kwargs), report


def left_to_pytorch(report):
    return {op.split(".")[1] for op, _ in report.fallbacks}


def kernels(report):
    return [kernel for plan, count in report.plans.items() for kernel in plan.kernels * count]


def twins(model):
    return model, copy.deepcopy(model)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_close(actual, expected, tolerance=1e-4, **options):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, **options)


def check(function, *args, tolerance=1e-4, **options):
    """The results, their strides and the arguments afterwards are eager's. Returns the report."""
    theirs, ours = ([x.clone() for x in args] for _ in range(2))
    actual, report = recorded(compiled(function, **options), *ours)
    assert_close((actual, ours), (function(*theirs), theirs), tolerance, check_stride=True)
    return report


def check_training(model, x, tolerance=1e-4, **options):
    def step(run, model):
        torch.manual_seed(1)
        source = x.clone().requires_grad_()
        y = run(source)
        y.backward(torch.linspace(-1, 1, y.numel()).view(y.shape).to(y))
        return y, y.stride(), source.grad, gradients(model), dict(model.named_buffers())

    eager, ours = twins(model.to(x.device))
    actual, report = recorded(step, compiled(ours, **options), ours)
    assert_close(actual, step(eager, eager), tolerance)
    return report
