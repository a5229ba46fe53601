"""This module renders pages from auto-escaped templates, with the security headers."""

from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from math import floor, log10
from pathlib import Path
from secrets import token_hex
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from tiltyard_chassis.errors import TiltyardError
from tiltyard_gateway.console.messages import for_browser
from tiltyard_gateway.http.auth import Caller
from tiltyard_gateway.http.errors import status_of
from tiltyard_schemas.fold.state import State

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With `no-referrer`, a browser would send our own forms with `Origin: null`.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_NOT_MEASURED = Markup('<span class="quiet" role="img" aria-label="not measured">&mdash;</span>')


def _figure(value: float | None, form: str = ".3g", unit: str = "") -> str:
    return _NOT_MEASURED if value is None else format(value, form) + unit


def _money(amount: float | None) -> str:
    """Shows cents, or three significant digits of a small amount, so that no cost reads as none."""
    decimals = 2 - floor(log10(amount)) if amount and 0 < amount < 1 else 2
    return _figure(amount, f",.{decimals}f")


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{1 if seconds >= 1 else 2}f} s"
    if seconds >= 2 * 86400:
        return f"{seconds / 86400:.1f} days"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _period(seconds: float) -> str:
    """Words a setting's length of time, such as `1 hour`."""
    units = ((86400, "day"), (3600, "hour"), (60, "minute"))
    size, unit = next((each for each in units if seconds >= each[0]), (1, "second"))
    return f"{seconds / size:.3g} {unit}{'s' * (seconds != size)}"


def _size(size: float) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:,.1f} {unit}"


def _when(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


_STATE = ContextVar[State]("state")
"""This is the state of the page that is being rendered. An imported macro sees only globals."""


def _name_of(submission_id: str) -> str:
    """Returns the name that a model has on every page. It is its id, unless it was given one."""
    submission = _STATE.get().get(submission_id)
    return (submission and submission.summary.model_name) or submission_id


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(figure=_figure, span=_span, size=_size, when=_when)
_TEMPLATES.filters.update(money=_money, period=_period, plain=for_browser)
_TEMPLATES.globals.update(name_of=_name_of, new_key=lambda: token_hex(16))


def is_console(request: Request) -> bool:
    return request.url.path == "/" or request.url.path.startswith("/console/")


def page(
    request: Request, caller: Caller | None, template: str, code: int = 200, **values: Any
) -> HTMLResponse:
    _STATE.set(request.app.state.gateway.context.view.state)
    text = _TEMPLATES.get_template(f"{template}.html").render(
        values, viewer=caller, path=request.url.path, link=_linker(request)
    )
    return HTMLResponse(text.encode(errors="replace"), code, HEADERS)


def _linker(request: Request) -> Callable[..., str]:
    def link(**changes: object) -> str:
        """Returns this page's query string with the changes applied."""
        kept = [each for each in request.query_params.multi_items() if each[0] not in changes]
        return "?" + urlencode([each for each in (*kept, *changes.items()) if each[1]])

    return link


def redirect(path: str) -> RedirectResponse:
    return RedirectResponse(path, 303, HEADERS)


def _way_back(request: Request) -> str:
    """Returns the page that was asked for, or the one whose form was posted, with its query."""
    path, query = quote(request.scope["path"]), request.url.query
    if request.method != "GET":
        try:
            _, _, path, query, _ = urlsplit(request.headers.get("referer", "/"))
        except ValueError:
            return "/"
    return f"{path}?{query}" if query else path


def error_page(request: Request, error: TiltyardError) -> HTMLResponse | RedirectResponse:
    code = status_of(error)[0]
    if code == 401:
        return redirect(f"/console/sign-in?{urlencode({'then': _way_back(request)})}")
    return page(request, getattr(request.state, "caller", None), "error", code, error=error)
