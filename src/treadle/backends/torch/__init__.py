"""The op set on PyTorch: plain ops anywhere, and Triton kernels and graphs on CUDA."""
