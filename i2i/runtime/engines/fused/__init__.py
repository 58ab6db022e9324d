"""The fused engine, which runs the kernels of `i2i.compiler.cpu` in this process."""
