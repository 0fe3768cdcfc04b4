"""Train a small GPT, written in plain NumPy, and let it write.

Its attention is not the usual one. Scores are softly capped, and each head learns how fast they
fall with distance, which is all that the model knows of position. Nobody wrote a kernel or a
gradient for that: refuse derives both from `attend`.

    python examples/train_gpt.py
    python examples/train_gpt.py --device cuda --layers 4 --width 256 --context 256
"""

import argparse
import math
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.random import Generator

import refuse
from refuse import nn

Array = Any  # of NumPy or on a GPU, and a stand-in for one while refuse traces
Layer = dict[str, Array]
Model = list[Layer]  # the embedding, the blocks, and the output layer

CAP, DROPOUT = 10.0, 0.1


class Config(NamedTuple):
    layers: int = 2
    width: int = 64
    heads: int = 4
    context: int = 64  # letters in each example
    batch: int = 16
    vocabulary: int = 128  # ASCII
    bf16: bool = False  # whether products work in bfloat16


# The text. To end a sentence well, the model must remember who began it.

ANIMALS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "frog": "croaks", "bee": "hums"}
MOODS = ["old", "small", "sleepy", "hungry", "proud"]
DEEDS = ["finds", "wants", "hides", "drops"]
THINGS = ["a pear", "the key", "my hat", "an egg", "some bread"]


def make_text(rng: Generator, sentences: int = 5000) -> str:
    def sentence() -> str:
        mood, animal, deed, thing = map(rng.choice, (MOODS, list(ANIMALS), DEEDS, THINGS))
        return f"The {mood} {animal} {deed} {thing} and {ANIMALS[animal]}.\n"

    return "".join(sentence() for _ in range(sentences))


def encode(text: str) -> Array:
    return np.array([ord(letter) for letter in text], np.int32)


def random_batch(rng: Generator, text: Array, config: Config) -> Array:
    """Each row has one letter more than the context, as the last input needs a target too."""
    starts = rng.integers(len(text) - config.context, size=(config.batch, 1))
    return text[starts + np.arange(config.context + 1)]


# The model


def random_model(rng: Generator, config: Config) -> Model:
    width = config.width

    def matrix(inputs: int, outputs: int) -> Array:
        return rng.standard_normal((inputs, outputs), np.float32) / math.sqrt(inputs)

    def block() -> Layer:
        return {
            "attention_gain": np.ones(width, np.float32),
            "qkv": matrix(width, 3 * width),
            "log_decay": np.linspace(-1, -4, config.heads, dtype=np.float32),
            "out": matrix(width, width),
            "mlp_gain": np.ones(width, np.float32),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width),
        }

    first = {"embedding": rng.standard_normal((config.vocabulary, width), np.float32)}
    last = {"gain": np.ones(width, np.float32), "logits": matrix(width, config.vocabulary)}
    return [first, *(block() for _ in range(config.layers)), last]


def product(a: Array, b: Array, config: Config) -> Array:
    dtype = bfloat16 if config.bf16 else np.float32
    return (a.astype(dtype) @ b.astype(dtype)).astype(dtype).astype(np.float32)


def norm(x: Array, gain: Array) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def dropout(x: Array, rng: Generator | None) -> Array:
    if rng is None:
        return x
    return np.where(rng.random(x.shape, np.float32) < DROPOUT, 0, x / (1 - DROPOUT))


def attend(q: Array, k: Array, v: Array, log_decay: Array, start: Array, config: Config) -> Array:
    """The axes are batch, head, position and feature. The first query is at position `start`."""
    distance = start + np.arange(q.shape[2])[:, None] - np.arange(k.shape[2])
    scores = product(q, k.mT, config) / math.sqrt(q.shape[3])
    scores = CAP * np.tanh(scores / CAP)
    scores = scores - np.exp(log_decay)[:, None, None] * distance.astype(np.float32)
    weights = nn.softmax(np.where(distance >= 0, scores, -np.inf))
    return product(weights, v, config)


def attention(x: Array, block: Layer, config: Config, cache: Array, start: Array) -> Array:
    batch, length, _ = x.shape
    qkv = product(x, block["qkv"], config).reshape(batch, length, 3, config.heads, -1)
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    if cache is not None:  # add the new keys and values to the earlier ones, and use them all
        cache["k"][:, :, start : start + length] = k
        cache["v"][:, :, start : start + length] = v
        k, v = cache["k"], cache["v"]
    mixed = attend(q, k, v, block["log_decay"], start, config)
    return product(mixed.swapaxes(1, 2).reshape(x.shape), block["out"], config)


def mlp(x: Array, block: Layer, config: Config) -> Array:
    return product(nn.gelu(product(x, block["up"], config), "tanh"), block["down"], config)


def forward(
    model: Model,
    tokens: Array,
    config: Config,
    rng: Generator | None = None,
    caches: list[Any] | None = None,
    start: Array = 0,
) -> Array:
    """The logits of the letter that follows each token. `rng` turns dropout on."""
    first, *blocks, last = model
    x = first["embedding"][tokens]
    for block, cache in zip(blocks, caches or [None] * len(blocks), strict=True):
        heard = attention(norm(x, block["attention_gain"]), block, config, cache, start)
        x = x + dropout(heard, rng)
        x = x + dropout(mlp(norm(x, block["mlp_gain"]), block, config), rng)
    return product(norm(x, last["gain"]), last["logits"], config)


# Training


def loss_of(model: Model, batch: Array, config: Config, rng: Generator | None) -> Array:
    logits = forward(model, batch[:, :-1], config, rng)
    return nn.cross_entropy(logits.reshape(-1, config.vocabulary), batch[:, 1:].reshape(-1))


def adam_state(model: Model) -> Model:
    """Running means of each weight's gradient, and of its square."""
    return [
        {name: (np.zeros_like(w), np.zeros_like(w)) for name, w in layer.items()} for layer in model
    ]


def adam(weight: Array, gradient: Array, means: tuple[Array, Array], t: float, rate: float) -> None:
    """Step `t`, counted from 1, in place. The means start at 0, which the divisions make up for."""
    mean, square = means
    mean += 0.1 * (gradient - mean)
    square += 0.01 * (gradient * gradient - square)
    weight -= rate * (mean / (1 - 0.9**t)) / (np.sqrt(square / (1 - 0.99**t)) + 1e-8)


@refuse.jit(tf32=True)
def train_step(
    model: Model, state: Model, batch: Array, config: Config, rng: Generator, t: float, rate: float
) -> Array:
    """The forward pass, the backward pass and the update, compiled as one. Returns the loss."""
    loss, gradients = refuse.value_and_grad(loss_of)(model, batch, config, rng)
    for layer, slopes, means in zip(model, gradients, state, strict=True):
        for name in layer:
            adam(layer[name], slopes[name], means[name], t, rate)
    return loss


def train(text: Array, config: Config, steps: int, device: str, rng: Generator) -> Model:
    model = random_model(rng, config)
    model, state = to_device(model, device), to_device(adam_state(model), device)
    for t in range(1, steps + 1):
        batch = to_device(random_batch(rng, text, config), device)
        rate = 0.4 / config.width * (1 - (t - 1) / steps)
        # A float may change freely between calls, where each new int would compile again.
        loss = train_step(model, state, batch, config, rng, float(t), rate)
        if t == 1 or t % 100 == 0 or t == steps:
            print(f"step {t:4}   loss {to_host(loss):.3f}", flush=True)
    return model


# Writing


def empty_caches(config: Config) -> list[Layer]:
    shape = (1, config.heads, config.context, config.width // config.heads)
    return [{name: np.zeros(shape, np.float32) for name in "kv"} for _ in range(config.layers)]


@refuse.jit
def next_logits(
    model: Model, caches: list[Layer], token: Array, position: Array, config: Config
) -> Array:
    """Reads one more token. Its position is an array, so one compiled step serves them all."""
    return forward(model, token.reshape(1, 1), config, caches=caches, start=position)[0, 0]


def write_sentence(model: Model, config: Config, device: str, rng: Generator) -> str:
    caches, text = to_device(empty_caches(config), device), "T"
    while len(text) <= config.context and not text.endswith("\n"):
        token, position = (to_device(np.array(n), device) for n in (ord(text[-1]), len(text) - 1))
        logits = to_host(next_logits(model, caches, token, position, config))
        text += chr(np.argmax(logits + rng.gumbel(size=len(logits))))  # a draw from their softmax
    return text.strip()


def to_device(nest: Any, device: str) -> Any:
    if isinstance(nest, dict):
        return {name: to_device(part, device) for name, part in nest.items()}
    if isinstance(nest, list | tuple):
        return [to_device(part, device) for part in nest]
    return nest if device == "cpu" else refuse.to_device(nest, device)


def to_host(x: Array) -> Array:
    return x.numpy() if isinstance(x, refuse.DeviceArray) else x


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT, and let it write.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=600)
    for name in ("layers", "width", "heads", "context", "batch"):
        parser.add_argument(f"--{name}", type=int, default=getattr(Config(), name))
    parser.add_argument("--bf16", action="store_true", help="multiply matrices in bfloat16")
    options = vars(parser.parse_args())
    device, steps = options.pop("device"), options.pop("steps")
    config, rng = Config(**options), np.random.default_rng(0)
    if config.width % config.heads:
        parser.error("--width must be a multiple of --heads")

    model = train(encode(make_text(rng)), config, steps, device, rng)
    print()
    for _ in range(8):
        print(write_sentence(model, config, device, rng))


if __name__ == "__main__":
    main()
