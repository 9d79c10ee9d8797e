"""The stacked torch path, which defines every result."""
