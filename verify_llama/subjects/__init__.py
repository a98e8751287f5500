"""Finds an implementation and runs requests on it. Nothing here imports the probes or the oracle."""
