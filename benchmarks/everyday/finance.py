"""Prices of options, and the risk of a series of returns."""

import math

import numpy as np

from benchmarks.everyday.table import one_f32, program, uniform
from benchmarks.workloads import Array, f32
from refuse import nn

RATE, VOLATILITY = 0.03, 0.25


@program(
    lambda n: [uniform(50, 150, n), uniform(50, 150, n), uniform(0.25, 3, n)],
    (1 << 25,),
    (30_000_001,),
    (300,),
)
def black_scholes(spot: Array, strike: Array, years: Array) -> tuple[Array, Array]:
    def normal_cdf(x: Array) -> Array:
        return 0.5 * (1 + nn.erf(x / math.sqrt(2)))

    spread = VOLATILITY * np.sqrt(years)
    d1 = (np.log(spot / strike) + (RATE + VOLATILITY**2 / 2) * years) / spread
    discounted = strike * np.exp(-RATE * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


@program(lambda *shape: [f32(*shape, scale=0.01)], (16384, 2520), (33001, 1259), (7, 150))
def max_drawdown(returns: Array) -> Array:
    wealth = np.cumprod(1 + returns, axis=1)
    return (1 - wealth / np.maximum.accumulate(wealth, axis=1)).max(1)


@program(one_f32, (262144, 252), (180_001, 365), (37, 50))
def asian_option(noise: Array) -> Array:
    dt = 1 / noise.shape[1]
    steps = (RATE - VOLATILITY**2 / 2) * dt + VOLATILITY * math.sqrt(dt) * noise
    paths = 100 * np.exp(np.cumsum(steps, axis=1))
    return math.exp(-RATE) * np.maximum(paths.mean(1) - 100, 0).mean()
