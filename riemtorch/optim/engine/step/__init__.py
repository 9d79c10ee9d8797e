"""What one step works with: its tasks, clock, random numbers, background thread and reports."""
