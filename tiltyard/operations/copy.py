"""This module copies every topic to an empty bus, as a backup or a migration."""

import re
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import filterfalse, product
from typing import NamedTuple, get_args

from tiltyard_chassis.bus import FILLER_KEY, Bus, Message, Outgoing, Partition, open_bus
from tiltyard_chassis.capacity.resource_names import (
    deployment_name,
    engine_name,
    installation_name,
)
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.runtime.wiring import store_of
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.state.erasures import Erasures
from tiltyard_chassis.state.follower import event_at_home, scan
from tiltyard_chassis.store import Store
from tiltyard_schemas import BattleOpened, PseudonymsInherited, Topic
from tiltyard_schemas.events.stages import Role
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import deploy_stage
from tiltyard_schemas.topics import FOLDED, TRAITS

_PIECE_BYTES = 8 << 20
_DEPLOYMENT = re.compile(rb"\b[a-z][a-z0-9-]{0,13}-[0-9a-f]{10}(?:-profiler)?")


class Copied(NamedTuple):
    installation: str
    records: dict[str, int]
    """The counts are by topic. In a dry run, they are upper bounds."""
    artifacts: int
    missing: list[str]
    """These submissions' artifacts are not in the store, so they cannot be copied."""


async def copy(context: Context, target: Settings, *, adopt: bool, dry_run: bool) -> Copied:
    """Copies the installation. Every record keeps its partition, order and timestamp.

    Unless it adopts the original's resources, the copy gets a new name and its own artifacts.
    """
    bus = context.bus
    name = context.installation if adopt else installation_name(context.random)
    ends = await bus.end_offsets(list(Topic))
    await context.view.catch_up()
    same_store = (target.store, target.home) == (context.settings.store, context.settings.home)
    owners = [e for e in context.view.state.live() if e.artifact and not (adopt and same_store)]
    missing = await _without_files(context, owners)
    folders = sorted({f for each in owners if each.id not in missing for f in _folders(each)})
    counts = {str(topic): 0 for topic in Topic}
    if dry_run:
        for partition, end in ends.items():
            counts[partition.topic] += end
        return Copied(name, counts, len(folders), missing)
    async with open_bus(target, like=bus) as other:
        await _check_empty(bus, other)
        store = context.store if same_store else store_of(target)
        for folder in folders:
            new_folder = name + folder.removeprefix(context.installation)
            await context.in_thread(partial(_copy_folder, context.store, store, folder, new_folder))
        rename = (lambda value: value) if adopt else _renaming(context, name)
        # `control` names the installation. Until it is there, a half-made copy owns nothing.
        for topics in ([topic for topic in Topic if topic is not Topic.CONTROL], [Topic.CONTROL]):
            for added in (False, True):
                part = {
                    each: end
                    for each, end in ends.items()
                    if each.topic in topics and added == (each.number >= bus.partitions(each.topic))
                }
                await _copy_records(context, other, part, rename, counts)
            if not adopt and Topic.CONVERSATIONS in topics and counts[Topic.CONVERSATIONS]:
                # A pseudonym depends on the name, and the copied text must still be found.
                await replace(context, bus=other).publish(
                    context.installation, PseudonymsInherited()
                )
    return Copied(name, counts, len(folders), missing)


async def _copy_records(
    context: Context,
    target: Bus,
    ends: dict[Partition, int],
    rename: Callable[[bytes], bytes],
    counts: dict[str, int],
) -> None:
    """Dead letters name records by offset, so the topics that are kept forever keep theirs."""
    written, now = dict.fromkeys(ends, 0), context.clock.now()

    def fillers(partition: Partition, until: int, time: datetime) -> list[Outgoing]:
        kept = TRAITS[partition.topic].retention == "forever" and partition == place(partition)
        return [Outgoing(partition, FILLER_KEY, b"", time)] * (until - written[partition]) * kept

    def place(partition: Partition) -> Partition:
        """A partition that was added later holds only misrouted records, which may lie anywhere."""
        return Partition(partition.topic, partition.number % target.partitions(partition.topic))

    def is_forgotten(message: Message) -> bool:
        """Kafka keeps a forgotten user's text until its next compaction, and a copy must not."""
        is_text = message.partition.topic is Topic.CONVERSATIONS
        event = event_at_home(context.bus, message) if is_text else None
        battle = event and event.data
        return isinstance(battle, BattleOpened) and erasures.forgets(
            battle.pseudonym, battle.erasures_seen
        )

    erasures = Erasures(context.bus)
    async with in_background(erasures.run()):
        await erasures.catch_up()
    async with aclosing(scan(context.bus, dict(written), ends)) as batches:
        async for batch in batches:
            records = []
            for partition, offset, key, value, timestamp in filterfalse(is_forgotten, batch):
                if partition.topic in (*FOLDED, Topic.RECORDS):
                    key, value = key and rename(key), rename(value)
                records += fillers(partition, offset, timestamp)
                records.append(Outgoing(place(partition), key, value, timestamp))
                written[partition] = offset + 1
                counts[partition.topic] += 1
            await target.append(records)
    await target.append([each for at, end in ends.items() for each in fillers(at, end, now)])


def _folders(submission: Submission) -> list[str]:
    return [part.folder for part in submission.artifact.parts] if submission.artifact else []


async def _without_files(context: Context, owners: list[Submission]) -> list[str]:
    kept = [each for each in owners if not each.controls.teardown]
    folders = {folder for each in kept for folder in _folders(each)}
    empty = {f for f in folders if not await context.in_thread(partial(context.store.files, f))}
    missing = [each.id for each in kept if empty.intersection(_folders(each))]
    if missing and len(missing) == len(kept):
        settings = context.settings
        raise BadInputError(
            f"{settings.store or settings.home / 'store'} has none of this bus's artifacts.",
            "Set TILTYARD_STORE to where they are; for a backup, to what --to-store was.",
        )
    return missing


async def _check_empty(bus: Bus, other: Bus) -> None:
    if any((await other.end_offsets(list(Topic))).values()):
        raise BadInputError(
            "The bus to copy to has records.", "Give a new file, or another --to-prefix."
        )
    for topic in Topic:
        if other.partitions(topic) != bus.partitions(topic):
            raise BadInputError(
                f"{topic} has {bus.partitions(topic)} partitions here, and "
                f"{other.partitions(topic)} there.",
                "Create it there with as many, or give another --to-prefix.",
            )


def _renaming(context: Context, name: str) -> Callable[[bytes], bytes]:
    """Returns a function that rewrites resource names, which are too random to match by chance."""
    old, names = context.installation, {}
    for each in context.view.state:
        for role in get_args(Role):
            for attempt, run in product(range(each.attempt), range(each.run(deploy_stage(role)))):
                before, after = (
                    deployment_name(at, each.id, role, attempt + 1, run + 1).encode()
                    for at in (old, name)
                )
                names[before] = after
    for engine in context.view.state.claims.shares:
        names[engine.encode()] = engine_name(name, engine.rpartition("-")[0], engine).encode()

    def rename(value: bytes) -> bytes:
        value = value.replace(old.encode(), name.encode())
        return _DEPLOYMENT.sub(lambda match: names.get(match[0], match[0]), value)

    return rename


def _copy_folder(source: Store, target: Store, folder: str, new_folder: str) -> None:
    for file in source.files(folder):
        inside = file.key.removeprefix(f"{folder}/")
        if source is target:
            target.copy(file.key, f"{new_folder}/{inside}")
            continue
        with (
            (source.local_path(folder) / inside).open("rb") as original,
            target.upload(f"{new_folder}/{inside}", file.size) as upload,
        ):
            while piece := original.read(_PIECE_BYTES):
                upload.write(piece)
