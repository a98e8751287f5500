"""The latency gate. Nothing in this package imports pytest."""
