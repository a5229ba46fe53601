import asyncio
import json
from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.simulation.process import Faults
from tests.simulation.world import open_world
from tests.support.virtual import cast, ok, record, refused, submit, virtual
from tiltyard_gateway.arena.ranking import pareto_front
from tiltyard_schemas import BattleOpened, DeadLettered, ExperimentStarted, TeardownRequested

HELLO = {"conversation": {"chat_history": [{"sender": "User", "message": "Hi {there}"}]}}
RATED = 15


async def board(http):
    await asyncio.sleep(RATED)
    return {each["submission_id"]: each for each in ok(await http.get("/leaderboard"))}


@virtual
async def test_a_battle_hides_names_until_its_vote_which_any_replica_takes_once(models):
    async with open_world(models) as world, world.gateway() as http, world.gateway() as other:
        assert "No two models" in refused(await http.post("/battles", json=HELLO), 409)
        await submit(world, http, "a", "b")
        await submit(world, http, "alone", ranking_group="other")
        sides = Counter()
        for vote in ["a", "B", "tie", "both bad"] * 5:
            battle = ok(await http.post("/battles", json=HELLO))
            assert set(battle) == {"battle_id", "reply_a", "reply_b"}
            path = f"/battles/{battle['battle_id']}/vote"
            names = ok(await other.post(path, json={"winner": vote}))
            assert battle["reply_a"] == f"I am {names['model_a']}."
            ok(await http.post(path, json={"winner": "a"}))
            sides[names["model_a"]] += 1
        assert set(sides) == {"a", "b"}
        refused(await http.post(f"/battles/{'0' * 32}-0/vote", json={"winner": "a"}), 404)
        rows = await board(http)
        assert [rows[name]["num_battles"] for name in ("a", "b", "alone")] == [20, 20, 0]

        lines = (await http.get("/submissions/a/preferences")).text.splitlines()
        pairs = [json.loads(line) for line in lines]
        assert len(pairs) == 10
        assert sum(each["chosen"] == "I am a." for each in pairs) == rows["a"]["num_wins"] - 5
        assert pairs[0]["prompt"].endswith("<START>\nUser: Hi {there}\nBot:")


@virtual
async def test_without_stored_text_votes_still_count(models):
    async with open_world(models, store_conversations=False) as world, world.gateway() as http:
        await submit(world, http, "a", "b")
        battle = ok(await http.post("/battles", json=HELLO))
        ok(await http.post(f"/battles/{battle['battle_id']}/vote", json={"winner": "a"}))
        assert (await board(http))["a"]["num_battles"] == 1
        assert world.of_type(BattleOpened)[0].data.text is None
        assert (await http.get("/submissions/a/preferences")).text == ""


@virtual
async def test_a_late_vote_counts_and_one_for_an_unknown_model_never_does(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "a", "b")
        ok(await http.post("/submissions/b/teardown"))
        await cast(http, "a", "b", 2, 1)
        await cast(http, "a", "later", 1, 0)
        await world.until(lambda: world.of_type(DeadLettered))
        await submit(world, http, "later")
        await world.stop("scorer")
        world.start("scorer")
        rows = await board(http)
        assert [rows[name]["num_battles"] for name in ("a", "b", "later")] == [3, 3, 0]
        assert rows["b"]["ineligible_reason"] == "it is torndown"


@virtual
async def test_pairing_favours_the_least_certain(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "a", "b", "c", "new")
        for a, b in combinations("abc", 2):
            await cast(http, a, b, 50, 50)
        await asyncio.sleep(RATED)
        pairings = [ok(await http.get("/battles/pairing")) for _ in range(200)]
        assert sum("new" in each.values() for each in pairings) > 190


@virtual
async def test_the_leaderboard_ranks_sorts_and_marks(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "top", "near", "low", "perfect", "unrated")
        await cast(http, "top", "near", 102, 98)
        await cast(http, "near", "low", 160, 40)
        await cast(http, "perfect", "low", 2, 0)
        rows = await board(http)
        ranks = {name: (e["rank"], e["rank_best"], e["rank_worst"]) for name, e in rows.items()}
        assert [ranks[name] for name in ("top", "near", "low")] == [(1, 1, 2), (2, 1, 2), (3, 3, 3)]
        assert (rows["perfect"]["flag"], rows["perfect"]["rank"]) == ("unbeaten", None)
        assert list(rows)[-1] == "unrated"
        assert [name for name, row in rows.items() if row["best_trade_off"]] == ["top"]
        page = await http.get("/leaderboard?sort=num_battles&limit=1")
        assert (ok(page)[0]["submission_id"], page.headers["X-Total-Count"]) == ("near", "5")


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=30))
def test_the_best_trade_offs_are_those_that_nothing_beats(figures):
    names = ("celo_rating", "family_friendly_score", "cost_per_thousand_requests")
    rows = [dict(zip(names, each, strict=True), hardware="one") for each in figures]

    def beats(a, b):
        return a != b and a[0] >= b[0] and a[1] >= b[1] and a[2] <= b[2]

    expected = [each for each in figures if not any(beats(other, each) for other in figures)]
    assert sorted(tuple(row[n] for n in names) for row in pareto_front(rows)) == sorted(expected)


@virtual
async def test_an_experiment_holds_its_arms_assigns_stably_and_reports_the_difference(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "base", "new", "outside")
        ok(await http.post("/experiments", json={"name": "x", "arms": ["base", "new"]}))
        refused(await http.get("/experiments/x/arm?user=u"), 409)
        for _ in "12":
            ok(await http.post("/experiments/x/start"))
        assert len(world.of_type(ExperimentStarted)) == 1
        assert (await record(http, "new"))["status"] == "protected"

        async def arms():
            return [ok(await http.get(f"/experiments/x/arm?user={n}")) for n in range(100)]

        assert (first := await arms()) == await arms()
        assert 35 < sum(each["submission_id"] == "new" for each in first) < 65
        for _ in range(10):
            assert "outside" not in ok(await http.get("/battles/pairing?experiment=x")).values()
        await cast(http, "new", "base", 300, 100)
        await asyncio.sleep(RATED)
        arm = ok(await http.get("/experiments/x"))["arms"][1]
        assert arm["difference"] == pytest.approx(190.8, abs=0.2)
        assert arm["ci_high"] - arm["difference"] == pytest.approx(39.3, abs=0.3)
        assert (arm["verdict"], arm["wins"], arm["losses"]) == ("better", 300, 100)
        ok(await http.post("/experiments/x/freeze"))
        assert (await record(http, "new"))["status"] == "deployed"
        ok(await http.post("/experiments/x/end"))
        assert "has ended" in refused(await http.post("/experiments/x/start"), 409)


@virtual
async def test_an_experiment_counts_only_peoples_votes_between_its_arms_while_it_ran(models):
    async with open_world(models, retirement_policy="off") as world, world.gateway() as http:
        await submit(world, http, "base", "new", "outside")
        ok(await http.post("/experiments", json={"name": "new", "arms": ["base", "new"]}))

        async def step(name, wins, losses):
            await asyncio.sleep(1)
            if name:
                ok(await http.post(f"/experiments/new/{name}"))
            await cast(http, "new", "base", wins, losses, source=name or "app")
            await cast(http, "new", "base", 0, 5, simulated=True)
            await cast(http, "outside", "new", 9, 1)
            await asyncio.sleep(RATED)
            record = ok(await http.get("/experiments/new"))
            arm = record["arms"][1]
            return arm["wins"], arm["losses"], arm["difference"], record["num_simulated"]

        assert await step(None, 1, 50) == (0, 0, None, 0)
        assert await step("start", 20, 10) == (20, 10, 120.4, 5)
        assert await step("freeze", 1, 50) == (20, 10, 120.4, 5)
        assert await step("start", 10, 0) == (30, 10, 190.8, 10)
        assert await step("end", 1, 50) == (30, 10, 190.8, 10)
        await world.stop("scorer")
        world.start("scorer")
        assert await step(None, 1, 50) == (30, 10, 190.8, 10)
        ok(await http.post("/votes/void", json={"vote_source": "start", "since": "1d"}))
        assert await step(None, 0, 0) == (0, 0, None, 10)


@pytest.mark.slow
def test_an_experiment_that_races_a_retirement_holds_all_its_arms_or_none(models):
    outcomes = Counter()

    @virtual
    async def race(seed):
        policy = {"retirement_keep_top": 1, "grace_seconds": 0, "rating_interval_seconds": 0.2}
        async with open_world(models, seed, **policy) as world, world.gateway() as http:
            await submit(world, http, "winner", "loser")
            ok(await http.post("/experiments", json={"name": "x", "arms": ["winner", "loser"]}))
            world.faults = Faults(delay=0.3)
            await cast(http, "winner", "loser", 180, 20)
            await world.until(lambda: world.state.get("loser").controls.deactivation or seed % 3)
            await asyncio.sleep(seed % 3 * seed / 20)
            started = (await http.post("/experiments/x/start")).is_success
            await asyncio.sleep(120)
            statuses = [(await record(http, name))["status"] for name in ("winner", "loser")]
            assert statuses == (["protected"] * 2 if started else ["deployed", "torndown"])
            outcomes[started] += 1
            outcomes["voided"] += any(map(world.state.why_void, world.of_type(TeardownRequested)))

    for seed in range(40):
        race(seed)
        if seed >= 10 and len(+outcomes) == 3:
            return
    pytest.fail(f"Not every outcome came up: {outcomes}")
