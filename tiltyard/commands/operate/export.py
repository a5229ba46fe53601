"""`tiltyard export` copies a submission out, so that plain vLLM can serve it."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from tiltyard.commands.bus_access import in_context
from tiltyard.commands.options import Name
from tiltyard.output import JsonFlag, print_result, progress_bar
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.inference.errors import UnknownSubmissionError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.store import Store
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.events.deploy import Allocated


def export(
    name: Name,
    folder: Annotated[str, typer.Argument(help="A new or empty folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Copy a submission's verified artifact, with its spec, a model card and a vLLM command."""
    from tiltyard.operations import export as operation

    if not folder.strip() or "://" in folder:
        raise BadInputError(f"{folder!r} is not a folder of this machine.", "Give a path.")

    async def find(context: Context) -> tuple[Store, SubmissionRecord, Allocated | None]:
        state = context.view.state
        if (submission := state.get(state.resolve(name))) is None:
            raise UnknownSubmissionError(name)
        return context.store, context.view.record(submission), submission.serving_allocation

    # The copy runs on the main thread, where Ctrl-C stops it and lets it clean up.
    found = in_context(find)
    path = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (Path raises on `~nobody`)
    with progress_bar() as progress:
        done = operation.export(*found, path, progress)
    text = (
        f"{done.submission_id} is in {done.folder}: {done.size_bytes / 1e6:,.1f} MB, and every "
        f"checksum matches.\nServe it with: {shlex.quote(done.script)}"
    )
    print_result(done._asdict(), text, as_json)
