"""The NVIDIA back end: fused groups as Triton kernel launches."""
