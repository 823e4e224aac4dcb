"""The kernels: each is a frozen value that can write its own code."""
