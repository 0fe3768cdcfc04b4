"""Compiling just in time: the caches of plans and kernels, the back ends, and the autotuner."""
