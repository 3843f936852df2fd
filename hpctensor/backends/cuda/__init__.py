"""The GPU back end: CUDA kernels compiled by NVRTC and launched through CuPy."""
