"""Generated checkpoints and inputs that isolate each block, and drive it where faults grow."""
