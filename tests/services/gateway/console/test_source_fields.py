from tests.simulation.endpoints import endpoint_settings, key_of
from tests.simulation.world import open_world
from tests.support.virtual import record, virtual
from tiltyard_gateway.console.spec_form import texts_of


@virtual
async def test_the_form_takes_an_adapter_and_an_endpoint_and_shows_no_key_or_address(models):
    settings = {"endpoints": endpoint_settings("gpt")}
    async with open_world(models, **settings) as world, world.gateway() as http:
        adapter = {"model_repo": str(models / "red"), "base_model": str(models / "good")}
        for name, fields in {
            "loaded": adapter,
            "merged": adapter | {"merge_adapter": "on"},
            "hosted": {"endpoint": "gpt"},
        }.items():
            form = texts_of(None) | fields | {"submission_id": name, "skip": "profile\nsafety"}
            assert (await http.post("/console/submit", data=form)).status_code == 303
        await world.until(world.settled)
        loaded, merged, hosted = [await record(http, e) for e in ("loaded", "merged", "hosted")]
        assert {each["status"] for each in (loaded, merged, hosted)} == {"deployed"}
        assert loaded["artifact"]["base"]
        assert merged["artifact"]["merged_into"]
        assert (hosted["best_of"], hosted["generation_params"]["top_k"]) == (1, 0)

        again = (await http.get("/console/submit?like=hosted")).text
        assert '<option value="gpt" selected>' in again
        pasted = await http.post(
            "/console/submit", data=texts_of(None) | {"endpoint": key_of("gpt")}
        )
        assert (pasted.status_code, "Choose one of" in pasted.text) == (422, True)
        for text in (again, pasted.text, (await http.get("/console/submissions/hosted")).text):
            assert key_of("gpt") not in text
            assert "gpt.invalid" not in text
