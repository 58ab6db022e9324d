"""From a generator's layers to kernels: an operator graph, its passes and the back ends."""
