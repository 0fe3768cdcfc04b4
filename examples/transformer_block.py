"""A GPT-2 block in plain NumPy, at its real size, fused by refuse and checked against NumPy.

It runs on the GPU if there is one, and otherwise on the CPU.
"""

import math
import time

import numpy as np

import refuse

WIDTH, HEADS, TOKENS = 768, 12, 1024


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def linear(x, weight, bias):
    return x @ weight + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(qkv):
    tokens = qkv.shape[0]
    q, k, v = qkv.reshape(tokens, 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])
    position = np.arange(tokens, like=qkv)
    is_visible = position[None, :] <= position[:, None]
    mixed = softmax(np.where(is_visible, scores, -np.inf)) @ v
    return mixed.swapaxes(0, 1).reshape(tokens, -1)


def block(x, weights):
    qkv = linear(layer_norm(x, *weights["norm_1"]), *weights["qkv"])
    x = x + linear(attention(qkv), *weights["out"])
    hidden = gelu(linear(layer_norm(x, *weights["norm_2"]), *weights["up"]))
    return x + linear(hidden, *weights["down"])


def random_weights(rng, width=WIDTH):
    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def norm():
        return 1 + 0.1 * normal(width), 0.1 * normal(width)

    def layer(inputs, outputs):
        return normal(inputs, outputs) / math.sqrt(inputs), 0.1 * normal(outputs)

    return {
        "norm_1": norm(),
        "qkv": layer(width, 3 * width),
        "out": layer(width, width),
        "norm_2": norm(),
        "up": layer(width, 4 * width),
        "down": layer(4 * width, width),
    }


def to_gpu(x, weights):
    moved = {name: tuple(map(refuse.to_device, pair)) for name, pair in weights.items()}
    return refuse.to_device(x), moved


def timed(fn, *args):
    """The result in host memory, and the milliseconds until it was there."""
    start = time.perf_counter()
    result = fn(*args)
    if isinstance(result, refuse.DeviceArray):
        result = result.numpy()
    return result, (time.perf_counter() - start) * 1e3


def main():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((TOKENS, WIDTH), np.float32), random_weights(rng)
    try:
        args, place = to_gpu(x, weights), "GPU"
    except refuse.RefuseError:
        args, place = (x, weights), "CPU"

    fused = refuse.jit(block)
    for kernel in fused.plan(*args).kernels:
        print(f"{kernel.scheduler:<12}{kernel.name}")

    expected, numpy_time = timed(block, x, weights)
    _, first_time = timed(fused, *args)
    actual, fused_time = timed(fused, *args)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    print(f"\nMatches NumPy: the largest difference is {np.abs(actual - expected).max():.1e}.")
    print(f"NumPy takes {numpy_time:.1f} ms, and refuse on the {place} {fused_time:.1f} ms.")
    print(f"The first call, which compiles, took {first_time:.0f} ms.")


if __name__ == "__main__":
    main()
