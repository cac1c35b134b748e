"""Numba decorators, SIMD intrinsics and threading for compiled kernels."""
