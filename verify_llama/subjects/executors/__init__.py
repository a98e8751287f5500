"""Run a subject in this process, in a subprocess or under torchrun."""
