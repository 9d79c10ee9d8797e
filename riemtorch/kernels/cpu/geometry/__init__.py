"""The CPU kernels' geometry where a point is a matrix. Each module works on one point's memory:

- `to_gradient(x, work, scratch, space)` turns the Euclidean gradient in `work` into the Riemannian one, and
  returns its squared length.
- `move(x, u, momentum, carries, scratch, space, eps)` retracts x along u, and if `carries` transports the momentum.
"""
