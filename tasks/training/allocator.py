"""Keeping freed memory for the next training step."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BLOCK = 32 << 20  # the most that glibc allows
MOST_KEPT = 256 << 20


def keep_freed_memory() -> None:
    """By default glibc returns each step's activations to the kernel; faulting them in again is a sixth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED_BLOCK)
        mallopt(M_TRIM_THRESHOLD, MOST_KEPT)
