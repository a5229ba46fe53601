"""Signing in stores a token in an HttpOnly, SameSite cookie."""

import re
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from tiltyard_gateway.console.forms import form_of
from tiltyard_gateway.console.rendering import page, redirect
from tiltyard_gateway.http.auth import COOKIE, Voter
from tiltyard_gateway.http.errors import RefusedError

router = APIRouter(prefix="/console")

_OUR_PAGE = re.compile(r"/(console/[\w./%~-]*)?(\?[!-~]*)?", re.ASCII)


@router.get("/sign-in")
async def ask_for_a_token(request: Request, then: str = "/") -> Response:
    return page(request, None, "sign_in", then=then, problem=None)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    form = await form_of(request)
    token, then = form.get("token", "").strip(), form.get("then", "/")
    try:
        request.app.state.authenticator.caller(token)
    except RefusedError:
        problem = "That token is not known here. Ask an operator for one."
        return page(request, None, "sign_in", 401, then=then, problem=problem)
    response = redirect(then if _OUR_PAGE.fullmatch(then) else "/")
    secure = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(COOKIE, quote(token), httponly=True, samesite="strict", secure=secure)
    return response


@router.get("/session")
async def session(request: Request, caller: Voter) -> Response:
    """A page with nothing to refresh asks for this empty one, to learn who is signed in."""
    return page(request, caller, "base")


@router.post("/sign-out")
async def sign_out() -> Response:
    (response := redirect("/console/sign-in")).delete_cookie(COOKIE)
    return response
