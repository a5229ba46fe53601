import asyncio
import json
import tracemalloc

import httpx
import pytest

from tests.simulation.world import open_world
from tests.support.chat_fixture import StubEngine, open_chat_fixture
from tests.support.virtual import TOKENS, bearer, ok, refused, submit, virtual
from tiltyard.commands.submissions import arena
from tiltyard_chassis.state.erasures import Erasures
from tiltyard_gateway.arena.preferences import preferences
from tiltyard_schemas import BattleJudged, BattleOpened, SubmissionCreated
from tiltyard_schemas.api.arena import Preference


async def test_an_export_holds_far_less_than_its_text(tmp_path, monkeypatch):
    monkeypatch.setattr("tiltyard_chassis.bus.sqlite.BATCH_SIZE", 10)
    text = {"conversation": {"memory": "m" * 20_000}, "reply_a": "A", "reply_b": "B"}
    opened = BattleOpened(model_a="a", model_b="b", text=text)
    won, lost = (BattleJudged(model_a="a", model_b="b", winner=w) for w in ("model_a", "model_b"))
    async with open_chat_fixture(tmp_path) as fixture:
        context = fixture.context
        await fixture.publish("a", SubmissionCreated(model_repo="tests/model"))
        events = [context.event(f"b{n}", each) for each in (opened, won, lost) for n in range(500)]
        await context.publish_all([*events, events[0], context.event("unjudged", opened)])
        tracemalloc.start()
        try:
            pairs = preferences(
                context, Erasures(context.bus), context.view.state.get("a"), simulated=False
            )
            chosen = [pair.chosen async for pair in pairs]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert chosen == ["A"] * 500
    assert peak < 3_000_000, "the text takes 10 MB"


@pytest.mark.parametrize("as_json", [False, True])
def test_the_command_writes_each_pair_as_it_arrives(monkeypatch, capsysbinary, tmp_path, as_json):
    pair = Preference(prompt="a\u2028b", chosen="A", rejected="B")
    line, printed = pair.model_dump_json().encode() + b"\n", []

    def body():
        for _ in range(3):
            yield from (line[:12], line[12:])
            printed.append(capsysbinary.readouterr().out)

    def answer(_, request):
        return httpx.Response(200, content=body())

    monkeypatch.setenv("TILTYARD_URL", "http://127.0.0.1:1")
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    output = tmp_path / "pairs.jsonl" if as_json else None
    arena.preferences("m", output, as_json=as_json)
    assert all(printed)
    whole = b"".join(printed) + capsysbinary.readouterr().out
    assert (output.read_bytes() if as_json else whole) == line * 3
    assert not as_json or json.loads(whole) == [pair.model_dump()] * 3


@virtual
async def test_pairs_hold_the_prompt_that_the_model_saw_even_after_its_teardown(models):
    async def export(path, **query):
        return [json.loads(e) for e in (await http.get(path, params=query)).text.splitlines()]

    history = [{"sender": s, "message": m} for s, m in (("User", "old " * 300), ("Bot", "Yes?"))]
    talk = {"memory": "Be kind.", "chat_history": [*history, {"sender": "User", "message": "Hi"}]}
    async with open_world(models, tokens=TOKENS) as world, world.gateway() as http:
        http.headers.update(bearer("sue"))
        await submit(world, http, "actor")
        http.headers.update(bearer("sam"))
        await submit(
            world, http, "helper", assistant=True, generation_params={"max_input_tokens": 99}
        )
        seen = ok(await http.post("/submissions/helper/chat", json=talk))["model_input"]
        http.headers.update(bearer("op"))
        for _ in range(2):
            await asyncio.sleep(100)
            battle = ok(await http.post("/battles", json={"conversation": talk}))
            vote = {"winner": "a" if "actor" in battle["reply_a"] else "b"}
            ok(
                await http.post(
                    f"/battles/{battle['battle_id']}/vote", json=vote, headers=bearer("vi")
                )
            )
        ok(await http.post("/submissions/helper/teardown"))
        await asyncio.sleep(100)
        assert ok(await http.get("/submissions/helper"))["status"] == "torndown"

        everyones = await export("/preferences")
        assert [(e["prompt_model"], e["rejected_model"]) for e in everyones] == [
            ("actor", "helper")
        ] * 2
        http.headers.update(bearer("sam"))
        pairs = await export("/submissions/helper/preferences")
        assert [each["prompt"] for each in pairs] == [seen] * 2
        assert await export("/preferences") == pairs
        (pair,) = await export(
            "/preferences", format="messages", since=max(e["time"] for e in pairs)
        )
        assert [each["content"] for each in pair["prompt"]] == ["Be kind.", "Yes?", "Hi"]
        assert pair["chosen"] == [{"role": "assistant", "content": "I am actor."}]
        for wrong in ({"since": "soon"}, {"format": "csv"}):
            refused(await http.get("/preferences", params=wrong), 422)


async def test_a_battle_that_stored_no_prompt_is_rendered_again_but_never_as_a_role_play(
    chat_fixture, tiny_llama
):
    await chat_fixture.add("a", tiny_llama, StubEngine("a"), use_chat_template=True)
    await chat_fixture.publish("b", SubmissionCreated(model_repo="no/files", assistant=True))
    talk = {"chat_history": [{"sender": "User", "message": "Hi"}]}
    text, models = (
        {"conversation": talk, "reply_a": "A", "reply_b": "B"},
        {"model_a": "a", "model_b": "b"},
    )
    await chat_fixture.publish(
        "old", BattleOpened(**models, text=text), BattleJudged(**models, winner="model_b")
    )

    async def prompts(name, form):
        context = chat_fixture.context
        pairs = preferences(
            context, Erasures(context.bus), context.view.state.get(name), simulated=False, form=form
        )
        return [pair.prompt async for pair in pairs]

    assert await prompts("a", "text") == ["<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"]
    assert await prompts("b", "text") == []
    assert await prompts("b", "messages") == [[{"role": "user", "content": "Hi"}]]
