"""The service's profile, over HTTP and in the simulation."""

from types import SimpleNamespace

import pytest

from tests.simulation.world import open_world
from tests.support.chat_fixture import open_chat_fixture
from tests.support.profile_stage import run_profile_stage
from tests.support.scripted_server import scripted_server
from tests.support.virtual import record, submit, virtual
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_schemas import Logged


async def profiled(home, folder, server, formatter=None, **settings):
    settings = {"profile_batches": "2", "profile_samples": 40, **settings}
    async with open_chat_fixture(home, **settings) as fixture:
        engine = SimpleNamespace(url=server.url, model="model")
        params = {"max_input_tokens": 2048, "max_output_tokens": 4, "best_of": 2}
        await fixture.add("m", folder, engine, generation_params=params, formatter=formatter or {})
        return await run_profile_stage(fixture, "m")


async def test_the_hit_rate_is_counted_with_one_reply_and_shows_the_step(tmp_path, tiny_llama):
    rates = []
    for step in (None, 1000):
        with scripted_server(counts_cache="metrics") as server:
            result = await profiled(
                tmp_path / str(step), tiny_llama, server, {"truncation_step": step}
            )
        assert (result.best_of, result.conversations.latencies[0].failed) == (2, 0)
        assert result.conversations.throughput_at_least > 0
        rates.append(result.conversations.cache_hit_rate)
    assert rates[0] < 0.5
    assert rates[1] > rates[0] + 0.15


async def test_a_bad_file_of_conversations_leaves_the_other_figures(tmp_path, tiny_llama):
    with scripted_server() as server:
        file = tmp_path / "missing.jsonl"
        result = await profiled(
            tmp_path, tiny_llama, server, profile_conversations=file, profile_samples=2
        )
    assert (result.conversations, result.latencies[0].failed) == (None, 0)
    assert "missing.jsonl" in result.warnings[-1]


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("abort", PermanentError, "ended in `abort`"),
        ("stops early", PermanentError, "reported 2048 and 6"),
        ("drops", TransientError, "hung up"),
        ("429", TransientError, "is full"),
    ],
)
async def test_a_fault_names_the_model_and_no_address(tmp_path, tiny_llama, fault, kind, words):
    with scripted_server(fault=fault) as server, pytest.raises(kind, match=words) as error:
        await profiled(tmp_path, tiny_llama, server)
    assert error.value.cause.startswith("The engine of m ")
    assert "127.0.0.1" not in str(error.value)


@virtual
async def test_a_search_starts_from_a_like_model_and_the_record_has_conversations(models):
    search = {"profile_batches": (), "profile_samples": None, "profile_max_batch_size": 3}
    async with open_world(models, **search) as world, world.gateway() as http:
        await submit(world, http, "first")
        await submit(world, http, "smaller", generation_params={"best_of": 2})
        await submit(world, http, "stepped", formatter={"truncation_step": 256})
        found = await record(http, "stepped")
        assert found["performance"]["reused_from"] is None
        assert found["conversation_throughput_at_least"] == pytest.approx(6, rel=0.05)
        started = [e for e in world.of_type(Logged) if "search starts" in e.data.message]
        assert [(e.subject, "of first," in e.data.message) for e in started] == [("stepped", True)]
