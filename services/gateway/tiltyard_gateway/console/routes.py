"""This router serves every page of the console, and its static files."""

from pathlib import Path

from fastapi import APIRouter, Response

from tiltyard_gateway.console.pages import (
    arena,
    batches,
    board,
    compare,
    engines,
    evaluations,
    experiments,
    operations,
    sign_in,
    submission,
    submit,
)
from tiltyard_gateway.console.rendering import HEADERS
from tiltyard_gateway.http.errors import RefusedError

router = APIRouter(include_in_schema=False)
for _pages in (
    board,
    submit,
    submission,
    compare,
    batches,
    evaluations,
    experiments,
    engines,
    arena,
    operations,
    sign_in,
):
    router.include_router(_pages.router)


_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC = {
    path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
    for path in Path(__file__).with_name("static").iterdir()
    if path.suffix in _MEDIA_TYPES
}


@router.get("/console/static/{name}")
async def static(name: str) -> Response:
    if name not in _STATIC:
        raise RefusedError(404, "There is no such file.", "Load the page again.")
    content, media_type = _STATIC[name]
    return Response(content, 200, HEADERS | {"Cache-Control": "max-age=300"}, media_type)
