"""The training step of `examples/train_gpt.py`, beside the same step in JAX."""
