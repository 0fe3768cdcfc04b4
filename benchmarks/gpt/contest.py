"""Check that refuse and JAX train the same model, and time their steps by the wall clock."""

import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.gpt.trainers import WithJax, WithRefuse
from examples import train_gpt
from examples.train_gpt import Array, Config, Model

BATCHES, ROUNDS, WARM_UP = 8, 5, 3
# Of the loss and of each gradient, as a share of its norm. Both sides round their products.
TF32_TOLERANCE, BF16_TOLERANCE = 0.02, 0.05


def trainers_for(config: Config, device: str) -> tuple[WithRefuse, WithJax]:
    """They compile side by side."""
    rng = np.random.default_rng(0)
    model = train_gpt.random_model(rng, config)
    text = train_gpt.encode(train_gpt.make_text(rng, sentences=1000))
    batches = [train_gpt.random_batch(rng, text, config) for _ in range(BATCHES)]
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(WithJax, model, batches, config)
        return WithRefuse(model, batches, config, device), theirs.result()


def differences(ours: tuple[Array, Model], theirs: tuple[Array, Model]) -> dict[str, float]:
    """Of the loss and each gradient, as shares of their norms."""
    (loss, gradients), (their_loss, their_gradients) = ours, theirs
    pairs = {"the loss": (loss, their_loss)}
    for n, (layer, their_layer) in enumerate(zip(gradients, their_gradients, strict=True)):
        pairs |= {f"{name} of layer {n}": (layer[name], their_layer[name]) for name in layer}
    return {name: _difference(*pair) for name, pair in pairs.items()}


def _difference(got: Array, want: Array) -> float:
    share = float(np.linalg.norm(got - np.asarray(want)) / np.linalg.norm(want))
    return math.inf if math.isnan(share) else share


def seconds_per_step(trainers: Sequence[WithRefuse | WithJax], steps: int) -> list[float]:
    """The median of some rounds of `steps`, in which the trainers take turns."""
    rounds = [[_timed(trainer, steps) for trainer in trainers] for _ in range(ROUNDS)]
    return [statistics.median(own) / steps for own in zip(*rounds, strict=True)]


def _timed(trainer: WithRefuse | WithJax, steps: int) -> float:
    trainer.train(WARM_UP)
    start = time.perf_counter()
    trainer.train(steps)
    return time.perf_counter() - start
