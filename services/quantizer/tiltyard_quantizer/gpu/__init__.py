"""Quantizing on a GPU. It needs torch and Triton, and gives the same bytes as the CPU."""
