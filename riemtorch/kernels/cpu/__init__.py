"""The fused CPU kernels, and what they are written with. All modules but `threads` import numba."""
