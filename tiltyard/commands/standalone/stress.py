"""`tiltyard stress` runs the stress check against any OpenAI-compatible server.

`tiltyard profile` shares its options.
"""

import asyncio
from random import Random
from typing import Annotated, Any, Literal

import typer
from pydantic import ValidationError

from tiltyard.output import JsonFlag, counted, figure, print_json, print_table, progress_bar
from tiltyard_chassis.errors import BadInputError, TiltyardError
from tiltyard_chassis.runtime.clock import SystemClock
from tiltyard_chassis.settings.stress import StressSettings

DEFAULT = StressSettings()
Url = Annotated[str, typer.Argument(help="The server's address, its base path, or a route's URL.")]
Model = Annotated[str, typer.Option(help="The model's name on the server.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="TILTYARD_API_KEY", help="Sent as a bearer token.")
]
Api = Annotated[
    Literal["auto", "completions", "chat"],
    typer.Option(
        case_sensitive=False, help="The route to load. `auto` takes the first that answers."
    ),
]
BestOf = Annotated[int, typer.Option(min=1, max=128, help="Replies to each request: its `n`.")]
OutputTokens = Annotated[int, typer.Option(min=1, max=131_072, help="Tokens in each reply.")]
Timeout = Annotated[float, typer.Option(help="Seconds after which a request has failed.")]


def stress_settings(**options: tuple[str, Any]) -> StressSettings:
    """Builds settings from `setting=(flag, value)` pairs, so that an error can name the flag."""
    try:
        return StressSettings(**{name: value for name, (_, value) in options.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        option = options[str(problem["loc"][0])][0]
        message = problem["msg"].removeprefix("Value error, ")
        raise BadInputError(f"{option}: {message}.", "See --help for an example.") from None


def stress(
    url: Url,
    model: Model,
    requests: Annotated[int, typer.Option(help="Requests in a round.")] = DEFAULT.check_requests,
    rounds: Annotated[int, typer.Option(help="Rounds to try until one passes.")] = 1,
    max_mean: Annotated[
        float | None, typer.Option(help="Fail if the mean latency is over this many seconds.")
    ] = None,
    best_of: BestOf = 1,
    output_tokens: OutputTokens = 64,
    timeout: Timeout = DEFAULT.check_timeout_seconds,
    api_key: ApiKey = None,
    as_json: JsonFlag = False,
    api: Api = "auto",
) -> None:
    """Send requests one after another, and report the failures and the latency's percentiles."""
    from tiltyard_stress.standalone.check import StandaloneCheck
    from tiltyard_stress.standalone.server import Server
    from tiltyard_stress.stress_check.rounds import Check, run_check

    settings = stress_settings(
        check_requests=("--requests", requests),
        check_rounds=("--rounds", rounds),
        check_max_mean_seconds=("--max-mean", max_mean),
        check_timeout_seconds=("--timeout", timeout),
    )

    async def run() -> Check:
        async with Server(url, model, api_key, None if api == "auto" else api) as server:
            await server.find_model(timeout)
            one = StandaloneCheck(server, Random(), output_tokens, best_of).ask
            with progress_bar() as progress:
                return await run_check(one, SystemClock(), settings, progress)

    check = asyncio.run(run())
    last = check.rounds[-1]
    if isinstance(check.error, BadInputError) and last.failed == last.requests:
        raise check.error
    if as_json:
        rounds_run = [each.model_dump() for each in check.rounds]
        print_json({**last.model_dump(), "passed": check.error is None, "rounds": rounds_run})
    else:
        for each in check.rounds:
            print(f"{counted(each.requests, 'request')}, {each.failed} failed.")
            if each.failed < each.requests:
                times = [figure(value, ".3f") for value in (each.mean, *each.percentiles.values())]
                headers = ["mean", *(f"p{rank}" for rank in each.percentiles)]
                print_table(["", "seconds"], zip(headers, times, strict=True))
    if check.error:
        raise TiltyardError(f"The check failed. {check.error.cause}", check.error.remedy)
