"""The kernels and the task scheduler, written in the DSL of `ir`."""
