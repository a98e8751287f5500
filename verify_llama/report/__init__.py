"""The result of a check, and its JSON, terminal and HTML forms."""
