"""Read a table of edges: split its rows, find its columns, and judge the graph that results."""
