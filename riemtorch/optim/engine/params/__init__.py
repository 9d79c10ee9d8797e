"""The parameters as the engine sees them: members, the blocks that a rule updates, and groups."""
