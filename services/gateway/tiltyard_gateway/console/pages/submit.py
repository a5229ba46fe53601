"""The submit page has the spec's form, and a preview of the prompt that its formatter renders."""

from collections.abc import Mapping

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import ValidationError

from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.prompting.formatter import formatted
from tiltyard_gateway.console import spec_form
from tiltyard_gateway.console.forms import PostingSubmitter, form_of, trimmed_label
from tiltyard_gateway.console.messages import for_browser
from tiltyard_gateway.console.rendering import HEADERS, page, redirect
from tiltyard_gateway.console.spec_values import values_of
from tiltyard_gateway.http.auth import Caller, Submitter
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep, find
from tiltyard_gateway.routes.submissions import NewSubmission
from tiltyard_schemas import ChatMessage, ChatRequest
from tiltyard_schemas.advice import assistant_advice
from tiltyard_schemas.problems import explain

router = APIRouter(prefix="/console/submit")

EXAMPLE = ChatRequest(
    memory="Wren is a herald who knows every rider.",
    prompt="It is the morning of the tournament.",
    bot_name="Wren",
    chat_history=(
        ChatMessage(sender="Wren", message="Welcome to the lists!"),
        ChatMessage(sender="User", message="Who rides first?"),
    ),
)


def _preview(texts: Mapping[str, str]) -> str:
    if texts.get("endpoint", "").strip():
        return "(An endpoint is sent the conversation as messages, and applies its own template.)"
    if texts.get("use_chat_template") or texts.get("assistant"):
        note = "(The model's own chat template is used. It is read when the model is submitted.)"
        read = spec_form.read_form({**texts, "model_repo": "any/model"})
        advice = None if isinstance(read, dict) else assistant_advice(read.spec, has_template=True)
        return f"{note}\n\n{for_browser(advice)}" if advice else note
    try:
        return formatted(spec_form.read_formatter(texts), EXAMPLE)
    except ValidationError as error:
        return f"({for_browser(explain(error.errors()))}.)"


def _endpoints(request: Request) -> dict[str, str]:
    """Returns each endpoint's model by its name. No page gets an address or a key."""
    endpoints = request.app.state.gateway.context.settings.endpoints
    return {name: each.model for name, each in endpoints.items()}


def _read(request: Request, texts: Mapping[str, str]) -> NewSubmission | dict[str, str]:
    """Reads the form as it will be sent, or returns an error message for each invalid field."""
    if problem := spec_form.endpoint_problem(texts, _endpoints(request)):
        return problem
    labels = "\n".join(map(trimmed_label, texts.get("labels", "").split("\n")))
    read = spec_form.read_form({**texts, "labels": labels})
    if isinstance(read, dict) or not read.revision:
        return read
    repo = (read.model_repo or "").rstrip("/")
    # A snapshot in the Hub's cache is the one folder that has a revision.
    if repo.startswith(("/", "s3://")) and not repo.endswith(f"/snapshots/{read.revision}"):
        return {"revision": "A folder has no revisions. Empty this field, or name a Hub repo."}
    return read


def _form(
    request: Request, caller: Caller, texts: Mapping[str, str], problems: Mapping[str, str]
) -> Response:
    read, blank = _read(request, texts), spec_form.texts_of(None)
    values = {
        "sections": spec_form.SECTIONS,
        "endpoints": _endpoints(request),
        "texts": texts,
        "problems": problems,
        "changed": {name for name, text in blank.items() if texts.get(name, "") != text},
        "sent": None if isinstance(read, dict) else values_of(read.spec),
        "obstacles": read if isinstance(read, dict) else {},
    }
    return page(request, caller, "submit", 422 if problems else 200, **values, text=_preview(texts))


@router.get("")
async def blank(
    request: Request, caller: Submitter, context: CurrentDep, like: str = ""
) -> Response:
    return _form(
        request, caller, spec_form.texts_of(find(context, like).spec if like else None), {}
    )


@router.post("")
async def submit(request: Request, caller: PostingSubmitter, gateway: GatewayDep) -> Response:
    texts = await form_of(request)
    read = _read(request, texts)
    if isinstance(read, dict):
        return _form(request, caller, texts, read)
    try:
        submission, _ = await gateway.admission.submit(caller, read.spec, read.submission_id)
    except TiltyardError as error:
        return _form(request, caller, texts, {spec_form.WHOLE_FORM: str(error)})
    return redirect(f"/console/submissions/{submission.id}")


@router.post("/review")
async def review(request: Request, caller: Submitter) -> Response:
    """Renders the form as it is filled, so that the page can show what would be sent."""
    return _form(request, caller, await form_of(request), {})


@router.post("/preview")
async def preview(request: Request, _: Submitter) -> Response:
    return PlainTextResponse(_preview(await form_of(request)), headers=HEADERS)
