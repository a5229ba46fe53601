"""This module compiles each kernel once for this CPU, and then loads it from a disk cache.

Numba's own cache needs numba, whose import and set-up take as long as quantizing a billion
weights. So the kernel's object code is kept instead, and llvmlite alone links it in.
An image has no lasting cache, so `prebuild` puts kernels in it, for any CPU that may run it.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from tiltyard_quantizer.backends import scales
from tiltyard_quantizer.planning import profiles
from tiltyard_quantizer.planning.profiles import Scheme

Kernel = Callable[..., int]


class Target(NamedTuple):
    cpu: str
    features: str


PREBUILT = Path(sys.prefix, "share", "tiltyard", "kernels")
_V3 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.2,+xsave"
# These are the targets of prebuilt kernels on each architecture, the fastest first.
_PORTABLE = {
    "x86_64": (
        Target("x86-64-v4", f"{_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"),
        Target("x86-64-v3", _V3),
    ),
    "aarch64": (Target("generic", "+neon"),),
}
_SYMBOL = "kernel"
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_FINITE = ctypes.CFUNCTYPE(_COUNT, _POINTER, _COUNT)
_QUANTIZE = ctypes.CFUNCTYPE(_COUNT, _POINTER, _COUNT, _COUNT, _POINTER, _POINTER, _POINTER)
_lock = threading.Lock()


def kernel(dtype: str, scheme: Scheme | None) -> Kernel:
    """Returns the quantize kernel, or `finite_kernel` without a scheme. Calls release the GIL."""
    with _lock:
        return _linked(dtype, scheme)[0]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "tiltyard", "kernels")


def portable_targets() -> tuple[Target, ...]:
    return _PORTABLE.get(llvm.get_process_triple().partition("-")[0], ())


def build_into(folder: Path, dtype: str, scheme: Scheme | None, target: Target) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / _file_name(dtype, scheme, target), _compile(dtype, scheme, target))


@cache
def _linked(dtype: str, scheme: Scheme | None) -> tuple[Kernel, object]:
    """Returns the function, and the LLVM engine that owns its memory."""
    host = _host()
    runnable = (
        t for t in portable_targets() if {*t.features.split(",")} <= {*host.features.split(",")}
    )
    cached = cache_folder() / _file_name(dtype, scheme, host)
    paths = (cached, *(PREBUILT / _file_name(dtype, scheme, target) for target in runnable))
    code = next(filter(None, map(_read, paths)), None)
    if code is None:
        code = _compile(dtype, scheme, host)
        # If the cache is not writable, each process compiles its own.
        with suppress(OSError):
            cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write(cached, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return (_QUANTIZE if scheme else _FINITE)(engine.get_function_address(_SYMBOL)), engine


@cache
def _host() -> Target:
    try:
        return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system.
        return Target(llvm.get_host_cpu_name(), "")


def _machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    architecture = llvm.Target.from_triple(llvm.get_process_triple())
    return architecture.create_target_machine(*target, opt=3, jit=True)


def _file_name(dtype: str, scheme: Scheme | None, target: Target) -> str:
    """Returns a name that covers everything that the object code depends on."""
    key = (_sources(), llvmlite.__version__, llvm.get_process_triple(), target, dtype, scheme)
    return f"{_digest(repr(key).encode()).hex()}.o"


@cache
def _sources() -> str:
    files = (__file__, Path(__file__).with_name("kernels.py"), scales.__file__, profiles.__file__)
    return _digest(b"".join(Path(file).read_bytes() for file in files)).hex()


def _compile(dtype: str, scheme: Scheme | None, target: Target) -> bytes:
    from tiltyard_quantizer.backends.cpu import kernels

    compiled = kernels.quantize_kernel(dtype, scheme) if scheme else kernels.finite_kernel(dtype)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for function in module.functions:
        if function.name == compiled.native_name:
            function.name = _SYMBOL
        elif not function.is_declaration:
            function.linkage = "internal"
    machine = _machine(target)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    # A call into numba's runtime would crash a process that has not imported it.
    needs = [f.name for f in module.functions if f.is_declaration and f.name[:5] != "llvm."]
    if needs:
        raise RuntimeError(f"a kernel must not call external functions, but calls {needs}")
    return bytes(machine.emit_object(module))


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        data = path.read_bytes()
        if data[:16] == _digest(data[16:]):
            return data[16:]
    return None


def _write(path: Path, code: bytes) -> None:
    # A torn or unfinished file fails its checksum, and is compiled again.
    path.write_bytes(_digest(code) + code)
