"""Read edges from files and objects, and write files safely."""
