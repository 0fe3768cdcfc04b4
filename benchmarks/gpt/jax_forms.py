"""The example's model, dropout and Adam, as a JAX user would write them."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from examples.train_gpt import CAP, DROPOUT, Config, Layer, Model

Carry = tuple[Model, Model, Model, Array, Array]  # weights, Adam's two means, a key, and steps done


def _product(a: Array, b: Array, config: Config) -> Array:
    dtype = jnp.bfloat16 if config.bf16 else jnp.float32
    return (a.astype(dtype) @ b.astype(dtype)).astype(jnp.float32)


def _norm(x: Array, gain: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def _dropout(x: Array, key: Array | None, number: int) -> Array:
    if key is None:
        return x
    is_dropped = jax.random.bernoulli(jax.random.fold_in(key, number), DROPOUT, x.shape)
    return jnp.where(is_dropped, 0, x / (1 - DROPOUT))


def _attention(x: Array, block: Layer, config: Config) -> Array:
    batch, length, _ = x.shape
    qkv = _product(x, block["qkv"], config).reshape(batch, length, 3, config.heads, -1)
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    scores = CAP * jnp.tanh(_product(q, k.mT, config) / math.sqrt(q.shape[3]) / CAP)
    scores -= jnp.exp(block["log_decay"])[:, None, None] * distance
    mixed = _product(jax.nn.softmax(jnp.where(distance >= 0, scores, -jnp.inf)), v, config)
    return _product(mixed.swapaxes(1, 2).reshape(x.shape), block["out"], config)


def _loss(model: Model, batch: Array, config: Config, key: Array | None) -> Array:
    first, *blocks, last = model
    x = first["embedding"][batch[:, :-1]]
    for n, block in enumerate(blocks):
        x += _dropout(_attention(_norm(x, block["attention_gain"]), block, config), key, 2 * n)
        hidden = jax.nn.gelu(_product(_norm(x, block["mlp_gain"]), block["up"], config))
        x += _dropout(_product(hidden, block["down"], config), key, 2 * n + 1)
    logits = _product(_norm(x, last["gain"]), last["logits"], config)
    chosen = jnp.take_along_axis(logits, batch[:, 1:, None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


@partial(jax.jit, static_argnames="config")
def loss_and_gradients(model: Model, batch: Array, config: Config) -> tuple[Array, Model]:
    """With dropout off."""
    return jax.value_and_grad(_loss)(model, batch, config, None)


def first_carry(model: Model) -> Carry:
    means, squares = (jax.tree.map(jnp.zeros_like, model) for _ in range(2))
    return jax.tree.map(jnp.array, model), means, squares, jax.random.key(0), jnp.zeros(())


@partial(jax.jit, static_argnames=("config", "rate"), donate_argnames="carry")
def train_step(carry: Carry, batch: Array, config: Config, rate: float) -> tuple[Carry, Array]:
    model, means, squares, key, t = carry
    (key, own_key), t = jax.random.split(key), t + 1
    loss, gradients = jax.value_and_grad(_loss)(model, batch, config, own_key)
    means = jax.tree.map(lambda mean, g: mean + 0.1 * (g - mean), means, gradients)
    squares = jax.tree.map(lambda square, g: square + 0.01 * (g * g - square), squares, gradients)

    def moved(weight: Array, mean: Array, square: Array) -> Array:
        return weight - rate * (mean / (1 - 0.9**t)) / (jnp.sqrt(square / (1 - 0.99**t)) + 1e-8)

    return (jax.tree.map(moved, model, means, squares), means, squares, key, t), loss
