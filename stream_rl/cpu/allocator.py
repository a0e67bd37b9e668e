"""Keeps freed host memory in the process, on glibc.

glibc gives each large block back to the system when it is freed, so every update would fault its activations,
gradients and snapshot in again. That takes a fifth of its time on a CPU.
"""

import ctypes
import os
import platform

from stream_rl.cpu import tricks_are_on

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Call it before a tensor is made or a thread starts: only the main arena can keep large blocks."""
    if not tricks_are_on():
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's tensors
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN's, and torch's in front of it
        os.environ.setdefault(cache, "96")  # each shape of a product has a kernel of 0.7 MB, and 1,024 are the default
    if _GLIBC is not None:
        for parameter, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            _GLIBC.mallopt(parameter, value)


def return_freed_memory() -> None:
    """Give freed memory back to the system. Call it after a peak that will not recur, such as loading a model."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
