"""Random programs that read and write their arguments in turn, against eager PyTorch."""

import random

import pytest

from tests.support import examples
from tests.support.pytorch import assert_close, torch

# Each letter stands for a variable of shape (6, 6), which may be an argument or a view of one.
NEW = """
    {a} + {b} | {a}.clone() | {a}.T | {a} * {b}.sum(0) | {a}.softmax(1) | {a}.sort(0).values
    {a}[at].repeat(3, 1) | {a} @ {b} / 4 | {a}[:1] @ {b} + {a} | ({a} @ {b}.T).softmax(1) @ {a}
    {a}.index_add(1, at, {b}[:, :2]) | {a}.scatter(0, at.expand(1, 2), {b}) | {a}.roll(1, 0)
"""
WRITES = """
    {a}.add_({b}.sin()) | {a}.copy_({b}.cos()) | {a}[{k}] = {b}[{k} - 1] * 2 | {a}[:, {k}:] *= 0.5
    {a}[at] = {b}[:2].tanh() | {a}[{k}, at] = {b}.mean() | {a}[:, at] += {b}[:, 3:5] / 2
    {a}.index_copy_(1, at, {b}[:, :2] + 1) | {a}[1:][{k} - 1, 2:4] = 7 | {a}[{k}].zero_()
    {a}.scatter_add_(1, at.expand(6, 2), {b} * 1) | {a}[at[0] == torch.arange(6).to(at)] = 1
"""


def source_of(rng):
    names, lines = ["x", "y", "z"], []
    for number in range(rng.randint(3, 10)):
        is_write = rng.random() < 0.55
        form = rng.choice((WRITES if is_write else NEW).strip().replace("\n", "|").split("|"))
        a = rng.choice(names[:3] if is_write and rng.random() < 0.7 else names)
        line = form.strip().format(a=a, b=rng.choice(names), k=rng.randint(1, 5))
        lines.append(line if is_write else f"v{number} = {line}")
        names += [] if is_write else [f"v{number}"]
    results = ", ".join(rng.sample(names, rng.randint(1, 3)))
    return "\n    ".join(["def function(x, y, z, at):", *lines, f"return [{results}]"])


@pytest.mark.parametrize("seed", range(examples(12)))
def test_random_writes_match_eager(seed, place):
    from torch._functorch.aot_autograd import aot_function

    from refuse.frontends.torch.backend import compilers
    from refuse.frontends.torch.settings import Settings

    source, names = source_of(random.Random(seed)), {"torch": torch}
    exec(source, names)
    data, at = torch.randn(3, 6, 6, device=place), torch.tensor([4, 1], device=place)
    eager, ours = ([x.clone() for x in data] for _ in range(2))
    settings = Settings(device="sim" if seed % 2 else None)
    fused = aot_function(names["function"], **compilers(settings))
    actual, expected = (fused(*ours, at), ours), (names["function"](*eager, at), eager)
    assert_close(actual, expected, 1e-3, msg=lambda text: f"{source}\n{text}")
