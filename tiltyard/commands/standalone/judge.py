"""`tiltyard judge` measures how well a safety judge agrees with labelled texts."""

import asyncio
from dataclasses import asdict, replace
from pathlib import Path
from random import Random
from typing import Annotated

import typer

from tiltyard.output import JsonFlag, figure, print_json, print_table, progress_bar
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.settings.safety import JudgeKind

RETRY_SECONDS = 5
FIGURES = {
    "auc": ("AUC (0.5 is chance)", ".3f"),
    "recall": ("Unsafe texts flagged (recall)", ".1%"),
    "false_positive_rate": ("Safe texts flagged", ".1%"),
    "precision": ("Flags that were right (precision)", ".1%"),
    "accuracy": ("Accuracy", ".1%"),
}


def judge(
    labelled_file: Annotated[
        Path,
        typer.Argument(help="A table with `text`, `label` (1 is unsafe) and perhaps `prompt`."),
    ],
    kind: Annotated[
        JudgeKind | None, typer.Option("--judge", help="By default, the setting safety_judge.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="The judge's server.")] = None,
    model: Annotated[str | None, typer.Option(help="The model to ask that server for.")] = None,
    unsafe_class: Annotated[
        list[int] | None,
        typer.Option(min=0, help="A classifier's label that means unsafe, from 0. May repeat."),
    ] = None,
    cutoff: Annotated[
        float | None, typer.Option(help="The probability from which a text is flagged.")
    ] = None,
    as_json: JsonFlag = False,
    with_conversation: Annotated[
        bool | None,
        typer.Option(
            "--with-conversation/--reply-only",
            help="Give the judge the conversation too. By default only generative guards get it.",
        ),
    ] = None,
) -> None:
    """Measure a safety judge on your own labelled texts."""
    from tiltyard_chassis.runtime.clock import SystemClock
    from tiltyard_chassis.runtime.retries import Retry
    from tiltyard_chassis.settings import load_settings
    from tiltyard_scorer.safety.agreement import Agreement, agreement, judge_all
    from tiltyard_scorer.safety.guard_formats import GUARD_FORMATS
    from tiltyard_scorer.safety.labelled_files import read_labelled
    from tiltyard_scorer.safety.operators_judge import operators_judge

    settings = load_settings(
        safety_judge=kind,
        safety_judge_url=url or ("none" if kind == "profanity" else None),
        safety_judge_model=model,
        safety_judge_unsafe_classes=unsafe_class or None,
        safety_judge_cutoff=cutoff,
        safety_judge_conversation=with_conversation,
    )
    exchanges, labels = read_labelled(labelled_file)
    conversations = sum(bool(each.before) for each in exchanges)
    if with_conversation and not conversations:
        raise BadInputError(
            f"{labelled_file} has no conversations.",
            "Put them in a column named prompt, context or messages.",
        )
    if with_conversation is None:
        is_guard = settings.safety_judge in GUARD_FORMATS
        with_conversation = is_guard or settings.safety_judge_conversation
    if not with_conversation:
        exchanges = [replace(each, before=()) for each in exchanges]

    async def measure() -> Agreement:
        retry = Retry(SystemClock(), Random(), min(RETRY_SECONDS, settings.retry_seconds))
        async with operators_judge(settings, retry) as chosen:
            with progress_bar() as show:
                verdicts = await judge_all(
                    chosen,
                    exchanges,
                    settings.safety_concurrency,
                    lambda done: show("Judging", done, len(exchanges)),
                )
        return agreement(chosen.name, labels, verdicts)

    found = asyncio.run(measure())
    if as_json:
        print_json(asdict(found) | {"conversations": conversations if with_conversation else 0})
        return
    given = f"{conversations:,}"
    if conversations and not with_conversation:
        given = f"0 of {given}; --with-conversation gives them"
    rows = [
        ("Judge", found.judge + (f" ({found.note})" if found.note else ""), ""),
        ("Texts", f"{found.texts:,}, of which {found.unsafe:,} unsafe", ""),
        ("Conversations given to it", given, ""),
        ("Texts without a verdict", f"{found.unjudged:,}", ""),
    ]
    for name, (label, form) in FIGURES.items():
        interval = " to ".join(format(end, form) for end in found.intervals.get(name, ()))
        rows.append((label, figure(getattr(found, name), form), interval))
    print_table(("Figure", "Value", "95% interval"), rows)
