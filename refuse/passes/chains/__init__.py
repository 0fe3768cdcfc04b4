"""Chains: products that may share a kernel with what reduces them, and the rewrites that help.

In a frame of rows and columns, one product can *make* the elements, and another can *fold* the
columns, as any row reduction does. `find` proposes such products. The segmenter then tries to place
them, and the scheduler tests whether that pays.
"""
