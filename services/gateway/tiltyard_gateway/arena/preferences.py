"""This module exports battles as pairs for preference training.

Text and votes are on different topics. They are joined through a temporary table on disk that
holds no text, so an export's memory does not grow with its size.
"""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, closing
from datetime import datetime
from functools import partial
from typing import cast

from tiltyard_chassis.bus import Bus, Message, Partition
from tiltyard_chassis.prompting.conversation import messages_of, parts_of
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.erasures import Erasures
from tiltyard_chassis.state.follower import event_at_home, scan, subject_of
from tiltyard_gateway.arena.battle_inputs import rebuilt_input
from tiltyard_gateway.arena.first_votes import vote_in
from tiltyard_schemas import BattleJudged, BattleOpened, Event, Topic
from tiltyard_schemas.api.arena import Preference, PreferenceFormat
from tiltyard_schemas.fold.submission import Submission

_RECORDS_PER_TURN = 50
"""Other requests get the event loop after this many records."""

log = logging.getLogger(__name__)


async def preferences(
    context: Context,
    erasures: Erasures,
    among: Submission | Callable[[Submission], bool],
    *,
    simulated: bool,
    form: PreferenceFormat = "text",
    since: datetime | None = None,
) -> AsyncGenerator[Preference]:
    """Yields a pair for each battle's first vote, unless it is a tie, voided, or has no text.
    The text of a user who is forgotten meanwhile is left out from then on.

    `among` is the submission whose battles are wanted, or a test that picks several.
    """
    bus, unknown_prompts = context.bus, 0
    quoted_id = f'"{among.id}"'.encode() if isinstance(among, Submission) else b""
    ends = await bus.end_offsets([Topic.CONVERSATIONS])
    # With no file name, SQLite spills to a temporary file that nothing can leave behind.
    with closing(sqlite3.connect("")) as table:
        table.execute("CREATE TABLE battles (id TEXT PRIMARY KEY, vote, time) WITHOUT ROWID")
        async with aclosing(_records(bus, ends, quoted_id)) as records:
            async for battle_id, _ in records:
                table.execute("INSERT OR IGNORE INTO battles (id) VALUES (?)", [battle_id])
        if not table.total_changes:
            return
        await _add_votes(context, table, simulated, since)
        await erasures.catch_up()
        async with aclosing(_records(bus, ends, quoted_id)) as records:
            async for battle_id, message in records:
                query = "SELECT vote, time FROM battles WHERE id = ? AND vote != ''"
                found = table.execute(query, [battle_id]).fetchone()
                event = event_at_home(bus, message) if found else None
                if not (event and isinstance(event.data, BattleOpened)):
                    continue
                if erasures.forgets(event.data.pseudonym, event.data.erasures_seen):
                    continue
                table.execute("DELETE FROM battles WHERE id = ?", [battle_id])
                vote = BattleJudged.model_validate_json(found[0])
                if prompted := _prompted(context, among, event.data, vote):
                    opened = cast("Event[BattleOpened]", event)
                    time = datetime.fromisoformat(found[1])
                    if pair := await _pair(context, prompted, opened, vote, time, form):
                        yield pair
                    else:
                        unknown_prompts += 1
    if unknown_prompts:
        log.warning(
            "An export left out %d battles whose prompts were not stored, and cannot be rendered "
            "again. The format `messages` includes them.",
            unknown_prompts,
        )


async def _add_votes(
    context: Context, table: sqlite3.Connection, simulated: bool, since: datetime | None
) -> None:
    """Stores each battle's first vote, or an empty text if that vote is to be left out."""
    bus, voidings = context.bus, context.view.state.control.voided
    async with aclosing(_records(bus, await bus.end_offsets([Topic.BATTLES]))) as records:
        async for battle_id, message in records:
            query = "SELECT 1 FROM battles WHERE id = ? AND vote IS NULL"
            if table.execute(query, [battle_id]).fetchone() and (vote := vote_in(bus, message)):
                voided = any(
                    e.covers(vote.source, vote.time, vote.data.simulated) for e in voidings
                )
                wanted = not voided and (simulated or not vote.data.simulated)
                wanted = wanted and (since is None or vote.time >= since)
                row = vote.data.model_dump_json() if wanted else "", vote.time.isoformat()
                table.execute(
                    "UPDATE battles SET vote = ?, time = ? WHERE id = ?", [*row, battle_id]
                )


async def _records(
    bus: Bus, ends: Mapping[Partition, int], containing: bytes = b""
) -> AsyncGenerator[tuple[str, Message]]:
    """Yields records with their subjects. It holds one batch of one partition at a time."""
    for partition in ends:
        async with aclosing(scan(bus, {partition: 0}, ends)) as batches:
            async for batch in batches:
                for number, message in enumerate(batch):
                    if number % _RECORDS_PER_TURN == 0:
                        await asyncio.sleep(0)
                    if containing in message.value and (subject := subject_of(message)):
                        yield subject, message


def _winner_and_loser(vote: BattleJudged) -> tuple[str, str]:
    models = vote.model_a, vote.model_b
    return models if vote.winner == "model_a" else models[::-1]


def _prompted(
    context: Context,
    among: Submission | Callable[[Submission], bool],
    battle: BattleOpened,
    vote: BattleJudged,
) -> Submission | None:
    """Returns the wanted model whose prompt a pair gets, the winner if both are wanted."""
    text, models = battle.text, _winner_and_loser(vote)
    if text is None or text.reply_a == text.reply_b or vote.winner.startswith("tie"):
        return None
    if {battle.model_a, battle.model_b} != set(models):
        return None
    if isinstance(among, Submission):
        return among if among.id in models else None
    return next(filter(among, filter(None, map(context.view.state.get, models))), None)


async def _pair(
    context: Context,
    prompted: Submission,
    opened: Event[BattleOpened],
    vote: BattleJudged,
    time: datetime,
    form: PreferenceFormat,
) -> Preference | None:
    """Returns None if the pair needs the prompt's exact text, and that cannot be known."""
    battle, (winner, loser) = opened.data, _winner_and_loser(vote)
    text = battle.text
    assert text
    given = text.input_a if prompted.id == battle.model_a else text.input_b
    given = given or await rebuilt_input(context, prompted, text.conversation, opened)
    replies = {battle.model_a: text.reply_a, battle.model_b: text.reply_b}
    pair = partial(
        Preference,
        chosen_model=winner,
        rejected_model=loser,
        prompt_model=prompted.id,
        time=time,
        simulated=vote.simulated,
    )
    if form == "text":
        if not (given and given.prompt):
            return None
        return pair(prompt=given.prompt, chosen=replies[winner], rejected=replies[loser])
    kept = given.messages if given else None
    return pair(
        prompt=messages_of(parts_of(text.conversation)) if kept is None else list(kept),
        chosen=[{"role": "assistant", "content": replies[winner]}],
        rejected=[{"role": "assistant", "content": replies[loser]}],
    )
