"""Autograd functions that run the layers with CPU kernels, and fall back on their torch formulas."""
