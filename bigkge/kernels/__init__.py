"""Fused kernels for the CPU (numba) and the GPU (Triton)."""
