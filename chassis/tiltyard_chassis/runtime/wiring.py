"""The composition root builds a context on the bus, store and cluster that settings name."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

from tiltyard_chassis.bus import open_bus
from tiltyard_chassis.capacity.resource_names import installation_name
from tiltyard_chassis.cluster import Cluster
from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.runtime.clock import SystemClock
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.state.snapshots import installation_on, key_of, open_snapshot
from tiltyard_chassis.state.view import View
from tiltyard_chassis.store import Store
from tiltyard_chassis.store.folder import FolderStore
from tiltyard_chassis.telemetry.health import Health
from tiltyard_schemas.events.control import InstallationNamed
from tiltyard_schemas.fold.safety_gate import SafetyGate

if TYPE_CHECKING:
    from tiltyard_chassis.inference.chat import Chat


def store_of(settings: Settings) -> Store:
    if str(settings.store).startswith("s3://"):
        from tiltyard_chassis.store.s3 import S3Store

        return S3Store(str(settings.store), settings.home / "s3-mirror", settings)
    return FolderStore(Path(settings.store or settings.home / "store").expanduser())


def cluster_of(settings: Settings, store: Store) -> Cluster:
    if settings.cluster == "kserve":
        from tiltyard_chassis.cluster.kserve import KServeCluster

        return KServeCluster(settings)
    from tiltyard_chassis.cluster.local import LocalCluster

    return LocalCluster(settings, store)


def gate_of(settings: Settings) -> SafetyGate:
    return SafetyGate(
        settings.safety_required,
        settings.safety_threshold,
        guard=settings.default_guard_model,
        served_judge=settings.safety_judge != "profanity",
        trusted_guards=settings.safety_trusted_guards,
        max_kl=settings.fidelity_max_kl,
    )


@asynccontextmanager
async def open_context(
    service: str, settings: Settings, health: Health | None = None
) -> AsyncIterator[Context]:
    store = store_of(settings)
    cluster = cluster_of(settings, store)

    def make_chat(context: Context) -> "Chat":
        from tiltyard_chassis.inference.chat import Chat
        from tiltyard_chassis.inference.endpoints.transport import HttpTransport
        from tiltyard_chassis.inference.engine_client import EngineClient

        engines, endpoints = EngineClient(), HttpTransport()
        cleanup.push_async_callback(engines.aclose)
        cleanup.push_async_callback(endpoints.aclose)
        return Chat(context, engines, endpoints)

    async with open_bus(settings, service=service != "command") as bus, AsyncExitStack() as cleanup:
        context = Context(
            service=service,
            settings=settings,
            clock=SystemClock(),
            random=Random(),
            bus=bus,
            view=View(bus, gate_of(settings)),
            store=store,
            cluster=cluster,
            make_chat=make_chat,
            health=health or Health(),
        )
        async with following(context):
            yield context


@asynccontextmanager
async def following(context: Context) -> AsyncIterator[None]:
    """Keeps the view current. It has caught up, and the installation has a name, on entry."""
    # It is only a cache: a store that is down must not keep a service from starting.
    with suppress(TiltyardError):
        if name := await installation_on(context.bus):
            data = await context.in_thread(partial(context.store.read, key_of(name)))
            context.view.restore(await open_snapshot(context.bus, data))
            del data
            if context.service != "reaper":
                # The view has decoded them, and only the next snapshot's writer needs the records.
                context.view.snapshot.ratings.clear()
    context.health.consumers["view"] = lambda: context.view.positions
    watch = context.health.watch(context.bus, context.clock, context.settings.stall_seconds)
    async with in_background(context.view.run(), watch):
        await context.retry_forever(context.view.catch_up)
        if context.view.state.control.installation is None:
            naming = partial(
                context.request, installation_name(context.random), InstallationNamed()
            )
            await context.retry_forever(naming)
        yield
