"""Geometry that several manifolds share."""
