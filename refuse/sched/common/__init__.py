"""What all schedulers build kernels with."""
