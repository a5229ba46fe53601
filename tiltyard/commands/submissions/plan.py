"""`tiltyard plan` says what submitting a spec would do, and changes nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tiltyard.commands.submissions.submit import fields_of
from tiltyard.output import JsonFlag, money, print_result

if TYPE_CHECKING:
    from tiltyard.operations.forecast import EngineForecast, Forecast
    from tiltyard_schemas.events.quantize import Artifact


def plan(
    source: Annotated[
        str,
        typer.Argument(metavar="SPEC_FILE|REPO", help="JSON, YAML or TOML; a repo; or a folder."),
    ],
    profile: Annotated[str | None, typer.Option(help="How to quantize it.")] = None,
    hardware: Annotated[str | None, typer.Option(help="A hardware class.")] = None,
    assistant: Annotated[bool, typer.Option("--assistant", help="As for `submit`.")] = False,
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="PATH=VALUE", help="Override a field. May repeat."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what submitting a spec would do, from the model's headers alone."""
    fields = fields_of(source)
    fields.pop("submission_id", None)

    import asyncio

    from tiltyard.commands.bus_access import command_settings
    from tiltyard.operations.forecast import forecast
    from tiltyard.overrides import Override, apply, read_set
    from tiltyard.variations import valid_spec

    flags = {("profile",): profile, ("hardware",): hardware, ("assistant",): assistant}
    fixed = [Override(path, value) for path, value in flags.items() if value]
    spec = valid_spec(apply(fields, [*fixed, *map(read_set, sets or ())]))
    found = asyncio.run(forecast(command_settings(), spec))
    print_result(found, _text(found), as_json)


def _text(found: "Forecast") -> str:
    import yaml

    text = "\n".join(f"{name:<9} {words}" for name, words in _lines(found))
    if found.engine is None:
        return text
    # This copy shares no object between its parts, which YAML would write as an alias.
    service = found.engine.model_dump(mode="json")["inference_service"]
    manifest = yaml.safe_dump(service, sort_keys=False, width=100)
    title = "Its InferenceService" if found.cluster == "kserve" else "On KServe, it would be"
    return f"{text}\n\n# {title}:\n{manifest.rstrip()}"


def _lines(found: "Forecast") -> Iterator[tuple[str, str]]:
    yield "Model", found.model
    if artifact := found.artifact:
        weights = artifact.weights
        groups = f", in groups of {found.group_size}" if found.group_size else ""
        yield "Profile", f"{weights.profile}{groups}"
        yield "Base" if artifact.base else "Artifact", _stored(found, weights)
        if artifact.base:
            yield "Adapter", f"LoRA of rank {artifact.lora_rank}, {_stored(found, artifact)}"
    if found.engine:
        yield from _engine_lines(found.engine)
    else:
        yield "Engine", "none: it takes no artifact and no GPU of its own"
    yield from (("Warning", warning) for warning in found.warnings)


def _stored(found: "Forecast", artifact: "Artifact") -> str:
    from tiltyard_schemas.record import byte_size

    size = byte_size(artifact.size_bytes)
    if artifact.folder in found.stored:
        return f"{size}, already stored as {artifact.folder}"
    return f"{size}, from {byte_size(artifact.source_bytes)}" if artifact.source_bytes else size


def _engine_lines(engine: "EngineForecast") -> Iterator[tuple[str, str]]:
    held = engine.allocation
    devices = f"{held.gpus} x {held.gpu} for each replica" if held.gpus else "none"
    yield "GPUs", f"{devices}, in the class {held.hardware_class}"
    limits = [f"a window of {held.context_length:,} tokens"]
    if held.max_num_seqs:
        limits.append(f"{held.max_num_seqs:,} sequences at once")
    if engine.concurrent_requests is not None:
        limits.append(f"room for about {engine.concurrent_requests:.3g} of its longest requests")
    if held.max_lora_rank:
        limits.append(f"{held.max_loras} slots for adapters up to rank {held.max_lora_rank}")
    yield "Limits", ", ".join(limits)
    others = engine.shared_with
    more = f" and {len(others) - 3:,} more" if others[3:] else ""
    placements = {
        "joins": f"it would share {held.deployment} with {', '.join(others[:3])}{more}",
        "new": "a new one, which later submissions may share",
        "dedicated": "a dedicated one",
        "unknown": f"cannot know which it would share: {engine.why_unknown}. This is a new one",
    }
    yield "Engine", placements[engine.placement]
    if engine.cost_per_hour is None:
        yield "Cost", f"unknown: {held.hardware_class} has no price_per_gpu_hour"
    elif others:
        whole = money(engine.cost_per_hour * (len(others) + 1))
        yield (
            "Cost",
            f"{money(engine.cost_per_hour)} an hour, as its share of {whole}; nothing more",
        )
    else:
        yield "Cost", f"{money(engine.cost_per_hour)} an hour"
