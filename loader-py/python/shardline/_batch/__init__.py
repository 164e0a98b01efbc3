"""Makes the caller's values from the core's columns, and joins transformed samples again."""
