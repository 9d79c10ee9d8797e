"""Fit points to a graph."""
