"""Scatters: each thread owns some elements, and applies their updates in order."""
