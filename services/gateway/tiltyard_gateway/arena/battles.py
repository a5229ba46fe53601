"""This module opens battles and records votes. Any gateway replica can take a battle's vote."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tiltyard_chassis.bus import Partition
from tiltyard_chassis.prompting.conversation import Conversation, messages_of
from tiltyard_chassis.pseudonyms import pseudonym
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import task_group
from tiltyard_chassis.state.erasures import Erasures
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_gateway.arena.entrants import draw_pair
from tiltyard_gateway.arena.first_votes import FirstVotes
from tiltyard_gateway.arena.opened_battles import OpenedBattles
from tiltyard_gateway.arena.vote_caps import VoteCaps
from tiltyard_gateway.arena.vote_rules import answer_to, conflict_of_interest
from tiltyard_gateway.http.auth import Caller
from tiltyard_gateway.http.chat_metrics import measured
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_schemas import BattleJudged, BattleOpened, ChatMessage, ChatRequest, Topic
from tiltyard_schemas.api.arena import Battle, Pairing, Revealed, Vote
from tiltyard_schemas.events.battles import BattleInput, BattleText

FOLLOWED = (Topic.BATTLES, Topic.CONVERSATIONS)
_MAX_TEXT_BYTES = 900_000


class Battles:
    def __init__(
        self,
        context: Context,
        details: RatingDetails,
        erasures: Erasures,
        ends: Mapping[Partition, int],
    ) -> None:
        """`ends` are those of the `FOLLOWED` topics, from which the `followers` read."""
        self._context, self._chat, self._erasures = context, context.chat, erasures
        votes, battles = ({p: at for p, at in ends.items() if p.topic is t} for t in FOLLOWED)
        self.first_votes, self.caps = FirstVotes(context.bus, votes), VoteCaps(context)
        self._opened = OpenedBattles(context, battles)
        self.followers = (self.first_votes.run, self.caps.run, self._opened.run)
        self.pair = partial(draw_pair, context, details)

    async def open(
        self,
        pair: tuple[str, str],
        conversation: ChatRequest | Conversation,
        user: str | None = None,
    ) -> Battle:
        name = pseudonym(self._context.installation, user) if user else None
        seen = await self._erasures_of(name)
        async with task_group() as tasks:
            first, second = (tasks.create_task(self._reply(each, conversation)) for each in pair)
        (reply_a, input_a), (reply_b, input_b) = first.result(), second.result()
        text = BattleText(conversation=_stored(conversation), reply_a=reply_a, reply_b=reply_b)
        wanted = [text.model_copy(update={"input_a": input_a, "input_b": input_b})]
        if isinstance(conversation, ChatRequest):
            wanted.append(text)
        fitting = (e for e in wanted if len(e.model_dump_json().encode()) < _MAX_TEXT_BYTES)
        kept = next(fitting, None) if self._context.settings.store_conversations else None
        if kept and await self._erasures_of(name) == seen:
            announced = await self.announce(pair, text=kept, pseudonym=name, erasures_seen=seen)
        else:
            announced = await self.announce(pair)
        return Battle(battle_id=announced.battle_id, reply_a=reply_a, reply_b=reply_b)

    async def _erasures_of(self, name: str | None) -> int:
        if name:
            await self._erasures.catch_up()
        return self._erasures.requests(name)

    async def announce(self, pair: tuple[str, str], **kept: Any) -> Pairing:
        """Gives the pair an id that any replica takes a vote on. `kept` has the event's text."""
        (a, b), battle_id = pair, await self._opened.new_id()
        start = self.first_votes.earliest_offset(battle_id)
        opened = BattleOpened(model_a=a, model_b=b, votes_from=start, **kept)
        await self._context.publish(battle_id, opened)
        return Pairing(battle_id=battle_id, model_a=a, model_b=b)

    async def vote(self, caller: Caller, battle_id: str, vote: Vote) -> Revealed:
        """Publishes a vote that may count, and reads back which one does. A retry is safe."""
        context, state = self._context, self._context.view.state
        if (opened := await self._opened.find(battle_id)) is None:
            raise RefusedError(
                404, "There is no such battle, or it has expired.", "Open one with POST /battles."
            )
        a, b, start, _ = opened
        judged = BattleJudged(model_a=a, model_b=b, winner=vote.winner, simulated=vote.simulated)
        # Another replica may have opened the battle, between models that this one has yet to see.
        await context.view.catch_up()
        first = await self.first_votes.of(battle_id, start)
        allowed = context.settings.count_own_votes or not conflict_of_interest(
            state, caller, judged
        )
        if first is None and allowed:
            async with self.caps.one_more(caller):
                await context.publish(battle_id, judged, id=battle_id, source=caller.source)
            first = await self.first_votes.of(battle_id, start)
        return answer_to(state, caller, battle_id, judged, first)

    async def _reply(
        self, model: str, conversation: ChatRequest | Conversation
    ) -> tuple[str, BattleInput]:
        with measured(self._context, self._chat.serving(model)):
            reply = await self._chat.turn(model, conversation)
        messages = reply.kept_messages
        if messages is None and isinstance(conversation, Conversation):
            messages = tuple(messages_of(conversation.parts))
        writer = self._context.view.state.get(reply.model_name)
        prompt = "" if writer and writer.spec.endpoint else reply.model_input
        return reply.model_output, BattleInput(prompt=prompt, messages=messages)


def _stored(conversation: ChatRequest | Conversation) -> ChatRequest:
    """Returns the conversation in the form that release 0.1.0 reads.

    That has no template arguments, and no system message between turns. The inputs have both.
    """
    if isinstance(conversation, ChatRequest):
        return conversation.model_copy(update={"chat_template_kwargs": {}})
    bot, user = conversation.bot_name, conversation.user_name
    senders = {"bot": bot, "user": user, "system": "System"}
    memory, prompt, *turns = conversation.parts
    history = tuple(ChatMessage(sender=senders[each.kind], message=each.text) for each in turns)
    return ChatRequest(
        memory=memory.text, prompt=prompt.text, chat_history=history, bot_name=bot, user_name=user
    )
