"""The fused kernels as a C library, compiled ahead of time."""
