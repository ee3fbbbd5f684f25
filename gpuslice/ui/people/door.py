"""Signing in and out. Only a token that the API server knows says who somebody is."""

from collections.abc import Mapping

import structlog
from fastapi import Request, Response

from gpuslice.domain.errors import UserError
from gpuslice.kube.reviews import MAX_TOKEN_LENGTH, bearer_token
from gpuslice.runtime.http import BadRequestError, read_body
from gpuslice.ui.people.rights import Person, Rights
from gpuslice.ui.people.sessions import SESSION_SECONDS, Sessions, token_in

# With this prefix, a browser takes it from no other host, and only over HTTPS.
COOKIE = "__Host-gpuslice"
# Another site's page can send this only if we allow it to, and we never do.
OWN_PAGE_HEADER = "x-gpuslice-page"
_UNKNOWN = "the cluster does not know this token, or it has expired"

log = structlog.get_logger()


class StrangerError(Exception):
    """The text says why their token no longer serves, and is empty if they showed none."""


class Door:
    def __init__(self, rights: Rights, sessions: Sessions) -> None:
        self._rights, self._sessions = rights, sessions

    async def who_sent(self, request: Request) -> tuple[Person, bool]:
        """And whether they can sign out here, which behind a proxy they cannot."""
        if token := _forwarded(request.headers):
            if len(token) <= MAX_TOKEN_LENGTH and (person := await self._rights.person_with(token)):
                return person, False
            refusal = "the cluster does not know the token that your proxy sent, or it has expired"
        else:
            refusal = "your sign-in has ended" * (COOKIE in request.cookies)
        key = request.cookies.get(COOKIE, "")
        if token := self._sessions.token_of(key):
            if person := await self._rights.person_with(token):
                return person, True
            self._sessions.close(key)
            refusal = "your token has expired, or was revoked"
        raise StrangerError(refusal)

    async def sign_in(self, request: Request) -> Response:
        _require_own_page(request)
        try:
            token = token_in((await read_body(request, 1 << 20)).decode(errors="replace"))
        except UserError as error:
            raise StrangerError(str(error)) from None
        if (person := await self._rights.person_with(token)) is None:
            raise StrangerError(_UNKNOWN)
        self._sessions.close(request.cookies.get(COOKIE, ""))
        log.info("signed in", user=person.user.username)
        return _with_cookie(self._sessions.open(person.user.username, token), SESSION_SECONDS)

    async def sign_out(self, request: Request) -> Response:
        _require_own_page(request)
        self._sessions.close(request.cookies.get(COOKIE, ""))
        return _with_cookie("", 0)


def _forwarded(headers: Mapping[str, str]) -> str:
    """Never a header that only names a user: anybody who reaches us could send that."""
    bearer = bearer_token(headers.get("authorization", ""))
    return bearer or headers.get("x-forwarded-access-token", "")


def _require_own_page(request: Request) -> None:
    if OWN_PAGE_HEADER not in request.headers:
        raise BadRequestError("only the page itself may sign in or out", 403)


def _with_cookie(key: str, seconds: int) -> Response:
    response = Response(status_code=204)
    response.set_cookie(COOKIE, key, seconds, secure=True, httponly=True, samesite="strict")
    return response
