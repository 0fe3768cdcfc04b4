"""Gradients, and other parts of training and decoding."""
