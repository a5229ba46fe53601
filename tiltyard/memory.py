"""Keeps a process's memory near what it really holds."""

import ctypes
import platform

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def return_freed_buffers() -> None:
    """glibc otherwise keeps the room of fetches and of a fit's arrays, for each thread apart."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 300_000)
        libc.mallopt(_M_ARENA_MAX, 1)
