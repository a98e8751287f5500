"""Process-wide allocator settings."""

import numpy as np


def reuse_freed_memory() -> None:
    """Raise glibc's mmap threshold, which grows to the largest block freed so far, up to 32 MiB.

    Above the threshold every array gets new pages, and the page faults can cost more than the arithmetic.
    """
    np.empty(31 << 20, np.uint8)
