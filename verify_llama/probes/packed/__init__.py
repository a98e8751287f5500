"""Probes that share one checkpoint with the user's own config."""
