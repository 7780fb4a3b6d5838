"""Tensor operations with up to three backends: Numba kernels on a CPU, Triton kernels on a GPU, and native PyTorch."""
