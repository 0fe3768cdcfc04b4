"""Passes from graph to graph. `compile.py` runs them in order."""
