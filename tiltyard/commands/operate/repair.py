"""`tiltyard repair` makes a damaged or missing artifact again."""

from tiltyard.commands.bus_access import in_context
from tiltyard.commands.options import Name
from tiltyard.output import JsonFlag, print_result
from tiltyard_chassis.inference.errors import UnknownSubmissionError
from tiltyard_chassis.runtime.context import Context


def repair(name: Name, as_json: JsonFlag = False) -> None:
    """Make a submission's damaged or missing artifact again, keeping its id and rating."""
    from tiltyard.operations import repair as operation

    async def run(context: Context) -> None:
        state = context.view.state
        if (submission := state.get(state.resolve(name))) is None:
            raise UnknownSubmissionError(name)
        done = await operation.repair(context, submission)
        what = f"has its {', '.join(done.files)} again" if done.files else "is intact"
        text = f"The artifact of {submission.id} {what}."
        if submission.failure:
            text += f" Now run `tiltyard retry {submission.id}`."
        print_result(done._asdict(), text, as_json)

    in_context(run)
