"""The link objective: an edge that the graph lacks should be shorter than a pair with no edge."""
