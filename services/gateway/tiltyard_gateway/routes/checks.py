"""This route takes the reports of outside checks."""

from fastapi import APIRouter

from tiltyard_chassis.settings import Settings
from tiltyard_gateway.http.auth import Caller, Submitter
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_gateway.routes.dependencies import CurrentDep, find
from tiltyard_schemas.events.checks import CheckName, CheckRecord, CheckReported, NewCheckReport
from tiltyard_schemas.fold.submission import Submission

router = APIRouter(tags=["checks"])


@router.put("/submissions/{name}/checks/{check}")
async def report_check(
    name: str, check: CheckName, body: NewCheckReport, caller: Submitter, context: CurrentDep
) -> CheckRecord:
    """Puts a check's figures on the record, in place of its earlier ones. It is safe to repeat."""
    _must_be_allowed(context.settings, caller, submission := find(context, name), check)
    last = submission.checks.get(check)
    is_repeat = last and dict(last) == dict(body) | {"source": caller.source, "time": last.time}
    if not (is_repeat or submission.refuses_check(check)):
        report = CheckReported(check=check, **dict(body))
        await context.publish(submission.id, report, source=caller.source)
        await context.view.catch_up()
        # A late event replaces an archived submission with a folded one.
        submission = find(context, submission.id)
    if refusal := submission.refuses_check(check):
        raise RefusedError(409, *refusal)
    return submission.checks[check]


def _must_be_allowed(settings: Settings, caller: Caller, about: Submission, check: str) -> None:
    """A check that some token is granted is that token's, so no submitter can grade themselves."""
    reporters = [name for name, grant in settings.tokens.items() if check in grant.checks]
    if not reporters:
        caller.must_own(about)
    elif caller.role != "operator" and caller.name not in reporters:
        raise RefusedError(
            403,
            f"Only {', '.join(reporters)} may report the check {check}.",
            "Give yours another name.",
        )
