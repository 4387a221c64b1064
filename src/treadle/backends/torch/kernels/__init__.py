"""Triton kernels, each with the function that launches it. `TorchOps` is their reference."""
