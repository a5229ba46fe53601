from tests.simulation.world import open_world
from tests.support.page_text import read_page
from tests.support.virtual import record, submit, virtual


@virtual
async def test_a_submission_shows_its_fidelity_with_intervals_or_why_it_has_none(models):
    async with open_world(models, measure_fidelity=True) as world, world.gateway() as http:
        world.drift = lambda _: 2
        await submit(world, http, "bad", skip=["profile", "safety"])
        await submit(world, http, "sly", skip=["profile", "safety", "fidelity"])
        bad, sly = [await read_page(http, f"/console/submissions/{e}") for e in ("bad", "sly")]
        fidelity = (await record(http, "bad"))["fidelity"]
        for figure in (
            "{kl:.3g} nats a token (95%: {kl_ci_low:.3g} to {kl_ci_high:.3g})",
            "{top1_agreement:.1%} (95%: {top1_ci_low:.1%} to {top1_ci_high:.1%})",
            "Flagged damaged. That is far more than its profile usually costs.",
        ):
            assert figure.format(**fidelity) in bad.text
        assert "Fidelity Its spec skips it." in sly.text
        assert "tiltyard rerun" not in sly.text
