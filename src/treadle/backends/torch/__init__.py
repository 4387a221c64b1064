"""The op set on PyTorch: plain ops anywhere, and Triton kernels and graphs on CUDA."""

import os

# Read as torch is imported. Threads that spin are many times slower on cores that others share.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
