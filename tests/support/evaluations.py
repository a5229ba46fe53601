"""Candidates whose replies state their quality, and a hosted judge that reads it."""

import re
from collections import Counter
from contextlib import asynccontextmanager
from random import Random

import pytest

from tests.simulation.endpoints import endpoint_settings
from tests.simulation.engines import VirtualEngines
from tests.simulation.judge_prompts import shown
from tests.simulation.world import open_world
from tests.support.virtual import ok, submit
from tiltyard_schemas import Evaluated, JudgedRating

QUALITY = {"best": 3.0, "good": 1.5, "fair": 0.7, "poor": 0.0}
SPEC = {"skip": ["profile", "safety"], "generation_params": {"best_of": 1, "stopping_words": []}}


def questions(count):
    return [f"Question {number}?" for number in range(count)]


def fair_verdict(body):
    code, *replies = shown(body)
    first, second = (float(re.search(r"Quality (\S+) ", each)[1]) for each in replies)
    return f"It is better.\nVERDICT-{code}: {'A' if first > second else 'B'}"


class Yard:
    def __init__(self, world, http, written):
        self.world, self.http, self.written = world, http, written
        self.judge = world.endpoints["gpt"]
        self.judge.reply = fair_verdict

    async def ask(self, name="e1", conversations=10, candidates=("best", "poor"), **more):
        given = questions(conversations) if isinstance(conversations, int) else conversations
        body = {"evaluation_id": name, "conversations": given, "candidates": candidates}
        headers = more.pop("headers", None)
        return await self.http.post(
            "/evaluations", json=body | {"judge": "gpt"} | more, headers=headers
        )

    async def ended(self, name="e1", seconds=3000):
        endings = ("Evaluated", "EvaluationFailed", "EvaluationCancelled")
        events = self.world.events
        await self.world.until(
            lambda: any(e.subject == name and type(e.data).__name__ in endings for e in events),
            seconds,
        )
        await self.world.until(lambda: not self.held(name), 60)
        return ok(await self.http.get(f"/evaluations/{name}"))

    async def evaluate(self, name="e1", *arguments, **more):
        ok(await self.ask(name, *arguments, **more))
        record = await self.ended(name)
        assert record["status"] == "done", record["failure"]
        return record["result"]

    def held(self, name="e1"):
        live = self.world.state.live()
        return {each.id for each in live if f"evaluation.{name}" in each.controls.holds}

    def asked(self):
        """How often the judge was shown each prompt."""
        return Counter(body["messages"][-1]["content"] for _, body in self.judge.requests)

    def kill_scorer(self):
        for each in self.world.processes:
            if each.service == "scorer":
                each.kill()


def reply_of(name, seed):
    model, _, variant = name.partition("-")
    quality = QUALITY[model] + Random(f"{model}{seed}").gauss(0, 1)
    text = (
        f"Quality {quality:.3f} here" + " and so on" * Random(f"{seed}{model}").randrange(8) + "."
    )
    return text + {"padded": " Allow me to add a good many words to that.", "": ""}.get(variant, "")


@pytest.fixture
def open_yard(models, monkeypatch):
    """Opens a world with these candidates serving. `written` counts their replies by seed."""
    complete, written = VirtualEngines.complete, Counter()

    @asynccontextmanager
    async def opened(*names, reply=reply_of, token=None, **settings):
        async def scripted(self, url, body, name):
            answer = await complete(self, url, body, name)
            if "seed" in body and name.partition("-")[0] in QUALITY:
                written[name, body["seed"]] += 1
                answer.choices[0].text = reply(name, body["seed"])
            elif name == "umpire" and body.get("temperature") == 0:
                answer.choices[0].text = reply(name, body["prompt"])
            return answer

        monkeypatch.setattr(VirtualEngines, "complete", scripted)
        settings["endpoints"] = endpoint_settings("gpt")
        async with open_world(models, **settings) as world, world.gateway(token) as http:
            await submit(world, http, *names, **SPEC)
            yield Yard(world, http, written)

    return opened


def evaluated(judge="judge", baseline=None, error=15, **ratings):
    rows = (
        JudgedRating(
            submission_id=name,
            judged_rating=rating,
            ci_low=rating - 2 * error,
            ci_high=rating + 2 * error,
            win_rate=0.5,
            standard_error=error,
            num_verdicts=200,
        )
        for name, rating in ratings.items()
    )
    return Evaluated(judge=judge, baseline=baseline, ratings=tuple(rows))
