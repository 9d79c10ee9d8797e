"""The back end that stacks parameters and steps them with torch operations. Every kernel is tested against it."""
