"""Benchmarks of refuse beside PyTorch and XLA. Run each as `python -m benchmarks.<name>`."""
