import asyncio
import socket

import pytest

from tests.simulation.world import open_world
from tests.support.virtual import TOKENS, bearer, ok, refused, submit, virtual
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.settings import Settings
from tiltyard_gateway.service import check_exposure

ONE, MANY = "POST /submissions/{name}/", "POST /bulk/"
LEAST_ROLE = {
    None: ["GET /healthz", "GET /readyz", "GET /metrics"],
    "vi": [
        *(
            "POST /battles",
            "GET /battles/pairing",
            "GET /leaderboard/judges",
            "POST /battles/{battle_id}/vote",
        ),
        *("GET /leaderboard", "GET /experiments/{name}/arm", ONE + "chat"),
        *("GET /v1/models", "GET /v1/models/{name}", "POST /v1/chat/completions"),
        "POST /feedback",
    ],
    "sam": [
        *("POST /submissions", "GET /submissions", "GET /submissions/{name}"),
        *(f"GET /submissions/{{name}}/{part}" for part in ("events", "logs", "preferences")),
        *(at + a for at in (ONE, MANY) for a in ("deactivate", "reactivate", "teardown", "rerun")),
        *(ONE + "retry", ONE + "resubmit", "GET /aliases", "GET /overview", "GET /usage"),
        *("GET /experiments", "GET /experiments/{name}", "GET /preferences"),
        *("POST /submissions/batch", "GET /engines"),
        "PUT /submissions/{name}/checks/{check}",
        *("POST /evaluations", "GET /evaluations", "PUT /evaluations/{name}/parts/{part}"),
        *(f"GET /evaluations/{{name}}{part}" for part in ("", "/logs", "/transcript")),
        "POST /evaluations/{name}/cancel",
        *("GET /aliases/{name}/canary", "GET /aliases/{name}/canary/metrics/{metric}"),
        "GET /experiments/{name}/metrics/{metric}",
    ],
    "op": [
        *(at + action for at in (ONE, MANY) for action in ("protect", "release", "redeploy")),
        *(
            ONE + "scale",
            ONE + "promote",
            "POST /aliases/{name}/rollback",
            "DELETE /aliases/{name}",
        ),
        *("POST /pause", "POST /resume", "POST /votes/void", "POST /users/forget"),
        *("POST /experiments", "POST /experiments/{name}/{step}"),
    ],
}


@virtual
async def test_every_route_admits_exactly_the_roles_that_it_should(models):
    async with open_world(models, services=(), tokens=TOKENS) as world, world.gateway() as http:
        paths = ok(await http.get("/openapi.json"))["paths"]
        routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
        assert routes == {route for some in LEAST_ROLE.values() for route in some}
        callers = list(LEAST_ROLE)
        for least, some in LEAST_ROLE.items():
            for method, path in map(str.split, some):
                url = path.format(
                    name="x", check="x", metric="x", battle_id="x", step="start", part=1
                )
                for caller in callers:
                    answer = await http.request(method, url, headers=caller and bearer(caller))
                    allowed = callers.index(caller) >= callers.index(least)
                    expected = None if allowed else 403 if caller else 401
                    code = answer.status_code if answer.status_code in (401, 403) else None
                    assert code == expected, (method, path, caller, answer.text)
                    assert answer.status_code < 500


@virtual
async def test_a_submitter_controls_only_their_own_within_a_quota(models):
    async with open_world(models, tokens=TOKENS) as world, world.gateway() as http:
        http.headers.update(bearer("sue"))
        await submit(world, http, "hers", developer_uid="sam")
        http.headers.update(bearer("sam"))
        await submit(world, http, "his")
        assert ok(await http.get("/submissions/hers"))["developer_uid"] == "sue"
        for action in ("deactivate", "teardown", "retry", "resubmit"):
            assert "not yours" in refused(await http.post(f"/submissions/hers/{action}"), 403)
        for part in ("logs", "events", "preferences"):
            refused(await http.get(f"/submissions/hers/{part}"), 403)
        refused(await http.post("/submissions/his/teardown", json={"force": True}), 403)
        spec = {"model_repo": str(models / "good")}
        refused(await http.post("/submissions", json=spec | {"priority": 1}), 403)
        blend = {"submission_type": "blend", "members": ["his", "hers"]}
        refused(await http.post("/submissions", json=blend), 403)
        assert [each["key"] for each in ok(await http.get("/usage"))] == ["sam"]

        racing = await asyncio.gather(*(http.post("/submissions", json=spec) for _ in range(3)))
        assert sorted(each.status_code for each in racing) == [201, 429, 429]
        results = ok(await http.post("/bulk/teardown", params={"older_than": 0}))
        assert {each["submission_id"] for each in results} == {"his", "good_v1"}
        ok(await http.post("/submissions", json=spec))


@virtual
async def test_a_caller_past_the_rate_gets_a_429_and_others_do_not(models):
    settings = {"tokens": TOKENS, "requests_per_second": 5}
    async with open_world(models, services=(), **settings) as world, world.gateway() as http:
        codes = [
            (await http.get("/v1/models", headers=bearer("vi"))).status_code for _ in range(12)
        ]
        assert codes == [200] * 10 + [429] * 2
        ok(await http.get("/v1/models", headers=bearer("sam")))
        await asyncio.sleep(1)
        ok(await http.get("/v1/models", headers=bearer("vi")))


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "http://elsewhere.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.test", "Origin": "http://rebound.test"}, 421),
    ],
)
@virtual
async def test_another_sites_page_cannot_act(models, headers, code):
    async with open_world(models, services=()) as world, world.gateway() as http:
        refused(await http.post("/pause", headers=headers), code)
        assert not ok(await http.get("/overview"))["paused"]
        assert ok(await http.post("/pause", headers={"Origin": "http://localhost"}))["paused"]


def test_the_gateway_needs_tokens_beyond_loopback():
    # Bound, and never listening.
    with socket.socket() as everywhere, socket.socket() as loopback:
        everywhere.bind(("0.0.0.0", 0))
        loopback.bind(("127.0.0.1", 0))
        check_exposure(Settings(), loopback)
        check_exposure(Settings(tokens=TOKENS), everywhere)
        with pytest.raises(BadInputError, match="without tokens"):
            check_exposure(Settings(), everywhere)
