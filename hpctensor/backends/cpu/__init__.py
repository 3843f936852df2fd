"""The tuned CPU back end: kernels that hold factor rows in SIMD registers, compiled by LLVM as they are needed."""
