"""Weight quantization, applied from outside model.py."""
