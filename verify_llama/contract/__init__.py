"""What an adapter declares, receives and is asked to run."""
