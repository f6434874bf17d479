"""Settings of the C libraries under torch that matter on a CPU. Where a library is another one, they do nothing."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_OMP_PAUSE_SOFT = 1


def prefer_huge_pages() -> None:
    """It counts only before torch's first tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def limit_onednn_caches() -> None:
    """oneDNN keeps 0.6 MB of code for each shape of product, by default for 1,024. It counts only before the first."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "192")


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it hands each back, and every tensor pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, largest = ctypes.CDLL(None).mallopt, (1 << 31) - 1
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, largest), (_M_ARENA_MAX, 1)):
            mallopt(option, value)


def stop_openmp_threads() -> None:
    """End this thread's OpenMP workers, until it next computes.

    The sampler and the learner each have their own. With more of them than cores, GNU OpenMP puts all to sleep between
    operations, and waking them takes as long as a small operation does.
    """
    if library := gnu_openmp():
        library.omp_pause_resource_all(_OMP_PAUSE_SOFT)


@cache
def gnu_openmp() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return None
    return library if hasattr(library, "omp_pause_resource_all") and not hasattr(library, "kmp_malloc") else None
