"""For tests of canaries, experiments and feedback on the virtual clock."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.virtual import UNSHARED, ok, submit

HELLO = [{"role": "user", "content": "Hello"}]
BRIEF = {
    "generation_params": {"max_input_tokens": 32, "max_output_tokens": 4, "best_of": 1},
    "skip": ["profile", "safety"],
}


@asynccontextmanager
async def in_production(models, *others, **settings):
    """`old` has the alias `prod`, and `new` serves too."""
    from tests.simulation.world import open_world

    async with open_world(models, **UNSHARED | settings) as world, world.gateway() as http:
        await submit(world, http, "old", "new", *others, **BRIEF)
        ok(await promote(http, "old"))
        yield world, http


@asynccontextmanager
async def with_a_canary(models, share=0.5, **options):
    """`new` has this share of the users of `prod`."""
    async with in_production(models) as (world, http):
        ok(await promote(http, "new", share=share, **options))
        yield world, http


@asynccontextmanager
async def with_an_experiment(models, *others, **plan):
    """The experiment `trial` is running, with `old` as its baseline."""
    async with in_production(models, *others) as (world, http):
        await start_experiment(http, "trial", ["old", "new", *others], **plan)
        yield world, http


async def promote(http, name, **options):
    return await http.post(f"/submissions/{name}/promote", json={"alias": "prod", **options})


async def start_experiment(http, name, arms, **plan):
    ok(await http.post("/experiments", json={"name": name, "arms": arms, **plan}))
    ok(await http.post(f"/experiments/{name}/start"))


async def complete(http, model, user=None, **more):
    body = {"model": model, "messages": HELLO, "user": user, **more}
    return ok(await http.post("/v1/chat/completions", json=body))


async def completions(http, model, users):
    return await asyncio.gather(*(complete(http, model, user) for user in users))


async def feedback(http, metric, value, **about):
    return ok(await http.post("/feedback", json={"metric": metric, "value": value, **about}))


async def chat_and_report(http, model, users, metric, value_of):
    """Each user chats once. The app reports `value_of(the arm that replied)`, unless it is None."""
    for each in await completions(http, model, users):
        if (value := value_of(each["model"])) is not None:
            await feedback(http, metric, value, completion_id=each["id"])


async def measured(http, path, **query):
    """The report, once the scorer has had time for all that was sent."""
    await asyncio.sleep(30)
    return ok(await http.get(path, params=query))


def named(count, first=0):
    return [f"user-{number}@example.com" for number in range(first, first + count)]
