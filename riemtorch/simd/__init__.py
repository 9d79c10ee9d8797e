"""What fused CPU kernels are written with. Its modules import numba, so they are imported on first use."""
