"""A service runs in this process until it gets SIGTERM or SIGINT."""

import asyncio
import ctypes
import gc
import os
import platform
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from importlib import import_module

import structlog

from tiltyard_chassis.runtime.service import serve
from tiltyard_chassis.runtime.wiring import open_context
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.telemetry.health import Health
from tiltyard_chassis.telemetry.logs import configure_logs
from tiltyard_chassis.telemetry.probes import listen, serve_probes

PORTS = {
    "gateway": 8700,
    "quantizer": 8701,
    "deployer": 8702,
    "stress": 8703,
    "scorer": 8704,
    "reaper": 8705,
}
"""Each service listens on this port by default."""

log = structlog.get_logger()


def run_service(name: str, settings: Settings) -> None:
    configure_logs(name, settings)
    # A chat turn's few words take longer to hand to the tokenizer's threads than to tokenize.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if name == "scorer":
        return_freed_buffers()
    with listen(settings.host, settings.port or PORTS[name]) as port:
        asyncio.run(_until_signalled(name, settings, port))


async def _until_signalled(name: str, settings: Settings, port: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(64))
    running = asyncio.create_task(_run(name, settings, port))

    def stop() -> None:
        if not running.cancelling():
            log.info("Stopping.")
            running.cancel()
            # A job that ignores its stop flag must not keep the process alive.
            loop.call_later(settings.shutdown_seconds + 5, os._exit, 1)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError):
        await running


async def _run(name: str, settings: Settings, port: socket.socket) -> None:
    module, ready = import_module(f"tiltyard_{name}.service"), asyncio.Event()
    # What was imported stays for good, so no collection need walk it again.
    gc.freeze()
    is_gateway, health = name == "gateway", Health()
    if is_gateway:
        module.check_exposure(settings, port)
    async with (
        nullcontext() if is_gateway else serve_probes(port, health, ready.is_set),
        open_context(name, settings, health) as context,
    ):
        service = module.build(context, port) if is_gateway else module.build(context)
        ready.set()
        log.info("Ready.", port=port.getsockname()[1], installation=context.installation)
        await serve(context, service)


_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def return_freed_buffers() -> None:
    """Stops glibc from keeping freed fetch buffers and rating arrays in per-thread arenas."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 300_000)
        libc.mallopt(_M_ARENA_MAX, 1)
