"""Measures the harness: how many seeded faults it catches, and how many right subjects it rejects."""
