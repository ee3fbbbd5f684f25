"""The tokens that people have signed in with. A browser holds only a random key to its own."""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cachetools import TTLCache

from gpuslice.domain.errors import UserError
from gpuslice.kube.reviews import MAX_TOKEN_LENGTH

SESSION_SECONDS = 12 * 3600
MOST_SESSIONS = 2_000
# So that one user cannot push out everybody else's.
MOST_OF_ONE_USER = 10


@dataclass(frozen=True)
class _Session:
    username: str
    token: str = field(repr=False)
    opened_at: float


class Sessions:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._open = TTLCache[bytes, _Session](MOST_SESSIONS, SESSION_SECONDS, now)

    def open(self, username: str, token: str) -> str:
        own = [(key, it) for key, it in list(self._open.items()) if it.username == username]
        for old, _ in sorted(own, key=lambda it: -it[1].opened_at)[MOST_OF_ONE_USER - 1 :]:
            del self._open[old]
        key = secrets.token_urlsafe(32)
        self._open[digest(key)] = _Session(username, token, self._now())
        return key

    def token_of(self, key: str) -> str:
        session = self._open.get(digest(key))
        return session.token if session else ""

    def close(self, key: str) -> None:
        self._open.pop(digest(key), None)


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def token_in(pasted: str) -> str:
    """A terminal wraps a long token, and a kubeconfig or a header has words around it."""
    words = pasted.replace("\ufeff", " ").split()
    while words[1:] and words[0].lower() in ("authorization:", "bearer", "token:", "id-token:"):
        del words[0]
    token = "".join(words).strip("\"'")
    if not token:
        raise UserError("the token is empty")
    if len(token) > MAX_TOKEN_LENGTH:
        raise UserError(f"a token has at most {MAX_TOKEN_LENGTH:,} characters")
    if token.startswith("{"):
        raise UserError("this is JSON; paste only the value of its status.token")
    if not (token.isascii() and token.isprintable()):
        raise UserError("this is no token, as it has characters that no token has")
    return token
