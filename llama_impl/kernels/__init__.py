"""Device-specific kernels, applied from outside model.py."""
