"""A graph, its closure, its spanning forest and its shortest paths."""
