"""Hessian-vector products from a closure."""
