"""The `RowFormulas` of the built-in manifolds, which the CPU kernels and the Triton kernels share."""
