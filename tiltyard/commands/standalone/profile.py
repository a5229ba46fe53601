"""`tiltyard profile` measures latency against load on any OpenAI-compatible server."""

import asyncio
import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import TypeAdapter

from tiltyard.commands.standalone.stress import (
    DEFAULT,
    Api,
    ApiKey,
    BestOf,
    Model,
    Timeout,
    Url,
    stress_settings,
)
from tiltyard.output import JsonFlag, figure, plain, print_json, print_table, progress_bar
from tiltyard_chassis.errors import BadInputError, TiltyardError
from tiltyard_schemas.events.stress import BUILT_IN, Level, Profiled

if TYPE_CHECKING:
    from tiltyard_stress.standalone.profile import StandaloneProfile

MAX_RATE = 100_000
SHORT_NAMES = {"latency": "latency", "time_to_first_token": "TTFT", "time_per_output_token": "TPOT"}


def profile(
    url: Url,
    model: Model,
    batches: Annotated[
        str, typer.Option(help="Fixed numbers in flight to measure, such as 1,3,5.")
    ] = "",
    samples: Annotated[
        int | None, typer.Option(help="Requests at each level: 200 with --batches or --rate.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option(help="An open loop's requests a second, such as 2 or 0.5,1,2.")
    ] = None,
    best_of: BestOf = 1,
    input_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1_048_576,
            help="Tokens in each prompt: 1024. It truncates conversations, if given.",
        ),
    ] = None,
    output_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, max=131_072, help="Tokens in each reply: 64, or at most 512 in conversations."
        ),
    ] = None,
    budget: Annotated[
        float, typer.Option(help="The latency, in seconds, to read the throughput at.")
    ] = DEFAULT.profile_budget_seconds,
    precision: Annotated[
        float, typer.Option(help="Half the width of the interval to aim for, as a share.")
    ] = DEFAULT.profile_precision,
    max_batch_size: Annotated[
        int, typer.Option(help="The most that an adaptive search or an open loop has in flight.")
    ] = DEFAULT.profile_max_batch_size,
    max_seconds: Annotated[
        float, typer.Option(help="The time that an adaptive search may take.")
    ] = DEFAULT.profile_max_seconds,
    gpu_price: Annotated[
        float | None, typer.Option(help="What the server's GPUs cost an hour, in all.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Save the levels to this CSV file.")] = None,
    timeout: Timeout = DEFAULT.profile_timeout_seconds,
    api_key: ApiKey = None,
    as_json: JsonFlag = False,
    api: Api = "auto",
    budget_on: Annotated[
        str, typer.Option(help="What the budgets limit: mean, or a percentile such as p90.")
    ] = DEFAULT.profile_budget_on,
    ttft_budget: Annotated[
        float | None, typer.Option(help="A budget on the time to first token, in seconds.")
    ] = None,
    ttft_budget_on: Annotated[
        str | None, typer.Option(help="What that budget limits, if not --budget-on.")
    ] = None,
    tpot_budget: Annotated[
        float | None, typer.Option(help="A budget on the time per output token, in seconds.")
    ] = None,
    tpot_budget_on: Annotated[
        str | None, typer.Option(help="What that budget limits, if not --budget-on.")
    ] = None,
    conversations: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Replay the conversations in this file, or `built-in`."),
    ] = None,
    truncation_step: Annotated[
        int, typer.Option(min=0, help="Truncate conversations in steps of this many tokens.")
    ] = 0,
    metrics_url: Annotated[
        str | None,
        typer.Option(help="The vLLM whose /metrics count cache hits, if not the server."),
    ] = None,
    like: Annotated[
        Path | None, typer.Option(help="Start the search from this JSON profile of a like model.")
    ] = None,
) -> None:
    """Measure latency against load, and the highest throughput that meets the budgets."""
    from tiltyard_stress.conversations.scripts import load_scripts
    from tiltyard_stress.profiling.search import Search
    from tiltyard_stress.standalone.profile import StandaloneProfile, Traffic
    from tiltyard_stress.standalone.server import Server

    settings = stress_settings(
        profile_batches=("--batches", batches),
        profile_samples=("--samples", samples),
        profile_budget_seconds=("--budget", budget),
        profile_budget_on=("--budget-on", budget_on),
        profile_ttft_budget_seconds=("--ttft-budget", ttft_budget),
        profile_ttft_budget_on=("--ttft-budget-on", ttft_budget_on),
        profile_tpot_budget_seconds=("--tpot-budget", tpot_budget),
        profile_tpot_budget_on=("--tpot-budget-on", tpot_budget_on),
        profile_precision=("--precision", precision),
        profile_max_batch_size=("--max-batch-size", max_batch_size),
        profile_max_seconds=("--max-seconds", max_seconds),
        profile_timeout_seconds=("--timeout", timeout),
    )
    search, rates = Search.of(settings), _parse_rates(rate)
    if rates and search.batches:
        raise BadInputError("--rate and --batches are two ways to set the load.", "Give one.")
    _check_needs(
        ("--ttft-budget-on", ttft_budget_on, "--ttft-budget", ttft_budget),
        ("--tpot-budget-on", tpot_budget_on, "--tpot-budget", tpot_budget),
        ("--tpot-budget", tpot_budget, "--output-tokens of 2 or more", output_tokens != 1),
        ("--metrics-url", metrics_url, "--conversations", conversations),
        ("--truncation-step", truncation_step, "--conversations", conversations),
        (
            "--truncation-step",
            truncation_step,
            "a larger --input-tokens",
            (input_tokens or 0) > truncation_step,
        ),
        (
            "--like",
            like,
            "the adaptive search, without --batches or --rate",
            not (rates or batches),
        ),
    )
    if gpu_price is not None and not 0 <= gpu_price < 1e12:
        raise BadInputError("--gpu-price is not a price.", "Give a number such as 1.9.")
    if csv:
        _check_writable(csv)
    if like:
        search = replace(search, like=_saved_levels(like))
    scripts = None
    if conversations is not None:
        scripts = load_scripts(
            None if conversations == BUILT_IN else Path(conversations).expanduser()
        )
    _allow_many_connections()

    chosen = None if api == "auto" else api
    server = Server(url, model, api_key, chosen, "chat" if scripts else "completions")
    traffic = Traffic(best_of, input_tokens, output_tokens, scripts, truncation_step, rates)
    metrics = Server(metrics_url, model) if metrics_url else None
    run = StandaloneProfile(server, traffic, search, timeout, gpu_price, metrics)
    try:
        asyncio.run(_measure(run, csv))
    except (TiltyardError, KeyboardInterrupt):
        if run.visits and not as_json:
            _print_levels(run.result())
        raise
    _show(run.result(), as_json)
    if all(level.failed == level.requests for level in run.visits):
        raise TiltyardError("Every measured request failed.", "See the warnings above.")


async def _measure(run: "StandaloneProfile", csv: Path | None) -> None:
    from tiltyard_stress.profiling.report import as_csv

    with progress_bar() as progress:
        async for level in run.measure(progress):
            if not sys.stderr.isatty():
                print(f"Measured {level.batch_size} in flight.", file=sys.stderr)
            if csv:
                _save(csv, as_csv(run.result().latencies))


def _check_needs(*needs: tuple[str, object, str, object]) -> None:
    """Refuses an option that would have no effect without another."""
    for option, given, needed, present in needs:
        if given and not present:
            raise BadInputError(f"{option} needs {needed}.", f"Give that, or leave out {option}.")


def _saved_levels(path: Path) -> tuple[Level, ...]:
    from tiltyard_chassis.files.text import read_text

    try:
        saved = json.loads(read_text(path, 2**24))
        return TypeAdapter(tuple[Level, ...]).validate_python(saved["latencies"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise BadInputError(
            f"--like: {path} holds no profile.",
            "Save one with `tiltyard profile --json`, or `tiltyard status --json`.",
        ) from None


def _parse_rates(text: str | None) -> list[float]:
    if text is None:
        return []
    with suppress(ValueError):
        rates = [float(part) for part in text.replace(",", " ").split()]
        if rates and all(0.001 <= rate <= MAX_RATE for rate in rates):
            return rates
    raise BadInputError(
        f"--rate takes requests a second, from 0.001 to {MAX_RATE}.", "Give 2, or 0.5,1,2."
    )


def _check_writable(path: Path) -> None:
    """Checks the path before measuring begins, without changing the file."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadInputError(f"{path} cannot be written.", "Name a file in a folder that exists.")


def _save(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise TiltyardError(
            f"{path} cannot be written: {error.strerror}.", "Give --csv another path."
        ) from None


def _allow_many_connections() -> None:
    """Raises the open-file limit. macOS's default of 256 would look like server failures."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 8192 if hard == resource.RLIM_INFINITY else min(hard, 8192)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _show(result: Profiled, as_json: bool) -> None:
    from tiltyard_stress.profiling.report import cache_line, draw_curve, headline

    if as_json:
        print_json(result.model_dump(mode="json", exclude={"attempt", "hardware"}))
    else:
        _print_levels(result)
        print(draw_curve(result), end="\n\n")
        print(headline(result))
        if result.conversations:
            print(cache_line(result.conversations))
    for warning in result.warnings:
        print(f"Warning: {plain(warning)}", file=sys.stderr)


def _print_levels(result: Profiled) -> None:
    columns = {
        "rate": ("sent /s", "g"),
        "batch_size": ("in flight", "d"),
        "throughput": ("req/s", ".2f"),
        "latency_mean": ("mean s", ".3f"),
        "latency_p50": ("p50 s", ".3f"),
        "latency_p90": ("p90 s", ".3f"),
        "time_to_first_token": ("TTFT s", ".3f"),
        "time_per_output_token": ("TPOT s", ".4f"),
        "tokens_per_second": ("tok/s", ".0f"),
        "output_tokens": ("tok/reply", ".0f"),
        "cache_hit_rate": ("cached", ".0%"),
        "cost_per_thousand_requests": ("cost /1000", ".3g"),
        "failed": ("failed", "d"),
    }
    rows = [level.model_dump() for level in result.latencies]
    for budget in result.budgets:
        if budget.percentile and budget.statistic not in ("p50 latency", "p90 latency"):
            columns[budget.statistic] = (f"{budget.on} {SHORT_NAMES[budget.metric]} s", ".4f")
            for row in rows:
                row[budget.statistic] = row["budgeted"].get(budget.statistic, {}).get("seconds")
    if all(row["output_tokens"] in (None, result.output_tokens) for row in rows):
        del columns["output_tokens"]
    shown = [name for name in columns if any(row[name] is not None for row in rows)]
    print_table(
        [columns[name][0] for name in shown],
        ([figure(row[name], columns[name][1]) for name in shown] for row in rows),
        title=f"{result.input_tokens} tokens in, {result.best_of} x {result.output_tokens} out"
        + (
            f", on average over the turns of {result.conversations.source}"
            if result.conversations
            else ""
        ),
    )
