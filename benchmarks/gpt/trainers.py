"""The two contenders. Making one compiles it, and puts its own model and batches on the device."""

import jax
import numpy as np

import refuse
from benchmarks.gpt import jax_forms
from examples import train_gpt
from examples.train_gpt import Array, Config, Model, to_device, to_host
from refuse.explain.profile import Profile

RATE = 3e-4


class WithRefuse:
    def __init__(self, model: Model, batches: list[Array], config: Config, device: str) -> None:
        self.model = to_device(jax.tree.map(np.copy, model), device)
        self.state = to_device(train_gpt.adam_state(model), device)
        self.batches, self.config = to_device(batches, device), config
        self.rng, self.steps = np.random.default_rng(0), 0
        both = refuse.jit(refuse.value_and_grad(train_gpt.loss_of), tf32=True, dynamic=False)
        self._first = jax.tree.map(to_host, both(self.model, self.batches[0], config, None))
        # With kernels of its own, whatever sizes have run before.
        self._step = refuse.jit(train_gpt.train_step, tf32=True, dynamic=False)
        self.train(1)

    def first_loss_and_gradients(self) -> tuple[Array, Model]:
        """Of the model as it came and the first batch, with dropout off."""
        return self._first

    def profile(self) -> Profile:
        return self._step.profile(*self._next_arguments())

    def _next_arguments(self) -> tuple[object, ...]:
        batch = self.batches[self.steps % len(self.batches)]
        return self.model, self.state, batch, self.config, self.rng, self.steps + 1.0, RATE

    def train(self, steps: int) -> float:
        """Returns the last loss, once the device has ended its work."""
        for _ in range(steps):
            loss = self._step(*self._next_arguments())
            self.steps += 1
        return float(to_host(loss))


class WithJax:
    def __init__(self, model: Model, batches: list[Array], config: Config) -> None:
        self.model, self.batches, self.steps = model, jax.device_put(batches), 0
        self.carry, batch = jax_forms.first_carry(model), self.batches[0]
        self._both = jax_forms.loss_and_gradients.lower(model, batch, config).compile()
        self._step = jax_forms.train_step.lower(self.carry, batch, config, RATE).compile()

    def first_loss_and_gradients(self) -> tuple[Array, Model]:
        return jax.device_get(self._both(self.model, self.batches[0]))

    def train(self, steps: int) -> float:
        for _ in range(steps):
            self.carry, loss = self._step(self.carry, self.batches[self.steps % len(self.batches)])
            self.steps += 1
        jax.block_until_ready(self.carry)
        return float(loss)
