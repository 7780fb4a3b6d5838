"""Utilities that the Numba kernels share."""
