"""Adapters that ship with the harness."""
