"""Chains: a product makes a tile of elements at a time, and the same kernel reduces their rows."""
