"""`tiltyard quantize` runs the quantizer's own code, with no bus.

Start-up is a good part of its time, so nothing here imports what a run does not use.
"""

import gc
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiltyard.output import JsonFlag, plain, print_json, progress_bar
from tiltyard_chassis.errors import BadInputError
from tiltyard_quantizer.calibration import DEFAULT_TOKENS

if TYPE_CHECKING:
    from tiltyard_quantizer.fidelity.standalone import Measurement
    from tiltyard_quantizer.inspection.checkpoint import ModelCheckpoint
    from tiltyard_quantizer.planning.plan import Plan
    from tiltyard_quantizer.sources import Source


def quantize(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SRC",
            help="A folder or repo: a model, or a LoRA adapter.",
        ),
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    profile: Annotated[
        str, typer.Option(help="w8a8, w8a8-calibrated, fp8, w4a16, w4a16-calibrated or none.")
    ] = "w8a8",
    revision: Annotated[str | None, typer.Option(help="The repo's branch, tag or commit.")] = None,
    base_model: Annotated[
        str | None, typer.Option(help="An adapter's base. Default: the one that it names.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    threads: Annotated[
        int | None, typer.Option(min=1, max=256, help="Shards in flight. Default: one per core.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Chat text to calibrate on. Default: a built-in set.")
    ] = None,
    calibration_tokens: Annotated[
        int, typer.Option(min=256, max=2**22, help="The most tokens of that text to use.")
    ] = DEFAULT_TOKENS,
    as_json: JsonFlag = False,
    group_size: Annotated[
        int | None,
        typer.Option(help="The largest 4-bit group: 128, 64 or 32. Smaller suits more GPUs."),
    ] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Report how far its predictions are from SRC's.")
    ] = False,
    measure_text: Annotated[
        Path | None, typer.Option(help="Chat text to measure on. Default: a built-in set.")
    ] = None,
    measure_tokens: Annotated[
        int | None,
        typer.Option(min=256, max=16_384, help="The most tokens of that text. Default: 4,096."),
    ] = None,
) -> None:
    """Write a quantized checkpoint that vLLM serves. Run it again to resume."""
    from dataclasses import replace

    from tiltyard_quantizer.backends.devices import choose_device
    from tiltyard_quantizer.calibration.text import calibration_for
    from tiltyard_quantizer.manifest import summary
    from tiltyard_quantizer.planning.plan import make_plan
    from tiltyard_quantizer.planning.profiles import (
        CALIBRATED,
        CALIBRATED_PROFILES,
        GROUP_SIZES,
        SMOOTHED,
        WEIGHT_TYPES,
        parse_profile,
    )
    from tiltyard_quantizer.writing.artifact import RunOptions
    from tiltyard_quantizer.writing.destination import check_destination, quantize_into

    # Importing transformers makes millions of objects that last. Tracing them again and again
    # would take two seconds.
    gc.set_threshold(200_000)
    profile, destination = parse_profile(profile), _expand_user(str(destination))
    check_destination(destination)
    if calibration and profile not in CALIBRATED_PROFILES:
        raise BadInputError(
            f"{profile} uses no calibration text.", f"Add --profile {SMOOTHED} or {CALIBRATED}."
        )
    if group_size is not None and group_size not in GROUP_SIZES:
        raise BadInputError(f"vLLM has no groups of {group_size}.", "Use 128, 64 or 32.")
    if group_size and WEIGHT_TYPES[profile] != "int4":
        raise BadInputError(f"{profile} has no groups.", "Add --profile w4a16.")
    text = calibration_for(
        profile, calibration and _expand_user(str(calibration)), calibration_tokens
    )
    run = RunOptions(
        device=choose_device(device, _warn), threads=threads, calibration=text, on_warning=_warn
    )
    checkpoint = _inspect(source, revision, base_model, run.stop)
    plan = make_plan(checkpoint, profile, group_size or GROUP_SIZES[0])
    measurement = measured = None
    if measure or measure_text or measure_tokens:
        measurement = _measurement(plan, measure_text, measure_tokens, calibration)
    with progress_bar() as update:
        run = replace(run, on_progress=lambda done, total: update("Quantizing", done, total))
        manifest = quantize_into(plan, destination, run)
        if measurement:
            measured = measurement.run(destination, run.device, update, _warn)
    if as_json:
        print_json({**manifest, **measured.as_json()} if measured else manifest)
    else:
        warnings = [f"Warning: {warning}" for warning in manifest["warnings"]]
        figures = [*summary(manifest), *(measured.lines() if measured else ())]
        print(plain("\n".join([*warnings, f"Wrote {destination}", *figures])))


def _measurement(
    plan: "Plan", file: Path | None, tokens: int | None, calibration: Path | None
) -> "Measurement":
    from tiltyard_quantizer import fidelity
    from tiltyard_quantizer.fidelity.standalone import Measurement
    from tiltyard_quantizer.fidelity.text import fidelity_text

    file, calibration = (each and _expand_user(str(each)) for each in (file, calibration))
    text = fidelity_text(file, tokens or fidelity.DEFAULT_TOKENS, calibration, _warn)
    return Measurement(plan, text)


def _inspect(
    model: str, revision: str | None, base_model: str | None, stop: threading.Event
) -> "ModelCheckpoint":
    """Inspects a whole model, or an adapter as it will be once it is merged into its base."""
    from tiltyard_quantizer.adapters import is_adapter
    from tiltyard_quantizer.inspection.checkpoint import inspect
    from tiltyard_quantizer.sources.locate import open_source

    def open_model(name: str, at: str | None) -> "Source":
        return open_source(*_resolve_source(name, at), stop)

    source = open_model(model, revision)
    if not is_adapter(source, base_model and "--base-model"):
        return inspect(source)
    from tiltyard_quantizer.adapters.fitting import fit
    from tiltyard_quantizer.adapters.merging import merged_checkpoint

    return merged_checkpoint(fit(source, base_model, open_model))


def _warn(warning: str) -> None:
    print(plain(f"Warning: {warning}"), file=sys.stderr)


def _expand_user(path: str) -> Path:
    # Unlike Path's own, this leaves an unknown `~name` as it is.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _resolve_source(source: str, revision: str | None) -> tuple[str, str | None]:
    """Resolves SRC to a model and revision. An existing folder wins over a repo of that name."""
    path = _expand_user(source)
    if source and (os.path.lexists(path) or source.startswith(("/", ".", "~"))):
        return str(path.absolute()), revision
    from tiltyard_schemas.repos import split_repo

    repo, pasted = split_repo(source)
    if pasted and revision not in (None, pasted):
        raise BadInputError("SRC and --revision name different revisions.", "Keep one.")
    return repo, pasted or revision
