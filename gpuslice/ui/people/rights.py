"""Whose a token is and what they may read, as the API server said a few seconds ago.

An answer that has run out is never used, so nobody is sent anything while the API server is away.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

import msgspec
from cachetools import LRUCache, TTLCache

from gpuslice.kube.api import Api
from gpuslice.kube.reviews import User, may, user_of
from gpuslice.runtime.process import run_together
from gpuslice.ui.people.sessions import MOST_SESSIONS, digest

# How long a revoked token or right may still serve.
TRUST_SECONDS = 10.0
# How long a namespace may be missing from a user's menu, or linger in it.
MENU_SECONDS = 300.0
_MOST_ANSWERS = 100_000
# Anyone can send tokens. That must neither flood the API server nor hold up those signed in.
_STRANGERS_AT_ONCE = 2
_REVIEWS_AT_ONCE = 16
_REVIEW_SECONDS = 10

Right = Mapping[str, str]


@dataclass(frozen=True)
class Person:
    user: User
    # Of all that an authorizer is told, since one name can come with other groups.
    key: bytes


class Rights:
    def __init__(self, api: Api, now: Callable[[], float] = time.monotonic) -> None:
        self._api, self._now = api, now
        # Each with the time at which it was asked.
        self._people = LRUCache[bytes, tuple[Person, float]](2 * MOST_SESSIONS)
        self._answers = LRUCache[tuple[object, ...], tuple[bool, float]](_MOST_ANSWERS)
        self._refused = TTLCache[bytes, bool](MOST_SESSIONS, TRUST_SECONDS, now)
        self._strangers = asyncio.Semaphore(_STRANGERS_AT_ONCE)
        self._known = asyncio.Semaphore(_REVIEWS_AT_ONCE)
        self._menus = asyncio.Semaphore(_REVIEWS_AT_ONCE)

    async def person_with(self, token: str) -> Person | None:
        key, asked_at = digest(token), self._now()
        if (last := self._people.get(key)) and asked_at - last[1] < TRUST_SECONDS:
            return last[0]
        if key in self._refused:
            return None
        async with asyncio.timeout(_REVIEW_SECONDS), self._known if last else self._strangers:
            user = await user_of(self._api, token)
        if user is None:
            self._people.pop(key, None)
            self._refused[key] = True
            return None
        person = Person(user, digest(msgspec.json.encode(user, order="sorted").decode()))
        self._people[key] = person, asked_at
        return person

    async def may(self, person: Person, rights: Sequence[Right]) -> bool:
        """Whether they have all of `rights`."""
        known = self._recall(person, rights, TRUST_SECONDS)
        return await self._ask(person, rights, self._known) if known is None else known

    async def among(self, person: Person, needs: Mapping[str, Sequence[Right]]) -> list[str]:
        """The names whose rights they lately had. This is for a menu, and grants nothing."""
        known = {name: self._recall(person, it, MENU_SECONDS) for name, it in needs.items()}
        unknown = (name for name in needs if known[name] is None)

        async def work() -> None:
            for name in unknown:
                known[name] = await self._ask(person, needs[name], self._menus)

        if None in known.values():
            await run_together(*(work() for _ in range(_REVIEWS_AT_ONCE)))
        return [name for name in needs if known[name]]

    def _recall(self, person: Person, rights: Sequence[Right], seconds: float) -> bool | None:
        for right in rights:
            allowed, at = self._answers.get((person.key, *right.values()), (False, -inf))
            if self._now() - at >= seconds:
                return None
            if not allowed:
                return False
        return True

    async def _ask(self, person: Person, rights: Sequence[Right], turn: asyncio.Semaphore) -> bool:
        for right in rights:
            async with turn:
                asked_at, allowed = self._now(), await may(self._api, person.user, right)
            self._answers[person.key, *right.values()] = allowed, asked_at
            if not allowed:
                return False
        return True
