"""The maths functions, written in plain instructions so that no target needs a library.

They write code through `values`, which the LLVM and WGSL builders both provide.

The float functions take f32 or f64 values of any number of lanes. Where the machine's arithmetic
is IEEE 754's, they are within 4 ulp, and treat NaN, infinities, signed zeros and subnormals as
NumPy does. Lanes cannot branch apart, so a function computes each of its cases and selects; only
rare, slow cases sit behind a branch.
"""
