"""The tuned CPU back end: Numba kernels that hold factor rows in SIMD registers."""
