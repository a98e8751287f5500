"""A subject behind an HTTP API."""
