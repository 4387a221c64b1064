"""The op set on Treadle's own CPU kernels."""
