"""Prices of options, and the risk of a series of returns."""

import math

import torch
from torch import Tensor

from benchmarks.everyday.finance import RATE, VOLATILITY


def black_scholes(spot: Tensor, strike: Tensor, years: Tensor) -> tuple[Tensor, Tensor]:
    def normal_cdf(x: Tensor) -> Tensor:
        return 0.5 * (1 + torch.erf(x / math.sqrt(2)))

    spread = VOLATILITY * years.sqrt()
    d1 = (torch.log(spot / strike) + (RATE + VOLATILITY**2 / 2) * years) / spread
    discounted = strike * torch.exp(-RATE * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def max_drawdown(returns: Tensor) -> Tensor:
    wealth = (1 + returns).cumprod(1)
    return (1 - wealth / wealth.cummax(1).values).amax(1)


def asian_option(noise: Tensor) -> Tensor:
    dt = 1 / noise.shape[1]
    steps = (RATE - VOLATILITY**2 / 2) * dt + VOLATILITY * math.sqrt(dt) * noise
    paths = 100 * steps.cumsum(1).exp()
    return math.exp(-RATE) * (paths.mean(1) - 100).clamp(min=0).mean()
