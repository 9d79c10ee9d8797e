"""The distortion objective: distances should equal the lengths of shortest paths."""
