"""Quantizing on the CPU, with neither torch nor, once the kernels are cached, numba or NumPy."""
