"""This module keeps Python's and glibc's memory management from slowing or swelling a job."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Importing torch and transformers makes a million lasting objects, which the garbage collector
    would walk again and again. It is off meanwhile, and leaves them alone afterwards."""
    # Huge pages spare a large tensor thousands of page faults. torch reads this only once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # A later job imports nothing, and its garbage must not last.
        if len(sys.modules) > modules:
            gc.freeze()
            # Else Triton's bindings report their own objects as leaked, over many lines.
            atexit.register(gc.unfreeze)
        if was_enabled:
            gc.enable()


def release_freed_memory() -> None:
    """glibc reuses freed tensors' memory poorly, so the heap would grow with every layer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
