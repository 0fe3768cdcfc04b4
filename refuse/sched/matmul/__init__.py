"""The matmul scheduler: three main loops and BLAS, with one epilogue."""
