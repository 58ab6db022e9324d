"""The CPU back end: fused groups to LLVM IR, object code and a table of kernel calls."""
