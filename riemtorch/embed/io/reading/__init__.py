"""Read edge files as people save them. What is skipped is reported, and what is ambiguous is refused."""
