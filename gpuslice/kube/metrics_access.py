"""Who may read the metrics that tell of tenants. The API server judges each caller's token."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Mapping
from math import inf

import structlog
from cachetools import LRUCache, TTLCache

from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.resources import Resource
from gpuslice.kube.reviews import MAX_TOKEN_LENGTH, ask, bearer_token, may, user_of

# The chart's ServiceAccount, which has `_RIGHT` and no other.
ACCOUNT = "gpuslice-metrics"
# The API server's proxy drops Authorization, and passes this on.
TOKEN_HEADER = "x-gpuslice-token"
REFUSAL = "gpuslice's metrics need a token"
# As long as a kubelet keeps such a verdict.
TRUST_SECONDS = 300
# Monitoring is needed most while the API server is down.
OUTAGE_SECONDS = 3600

_RIGHT = {"group": "gpuslice.io", "resource": "metrics", "verb": "get"}
# Anyone can send tokens, and that must not become a flood for the API server.
_REVIEWS_AT_ONCE = 2
# Within the time that `top` gives an agent.
_REVIEW_SECONDS = 3
# The shortest life that the API server gives a token.
_TOKEN_SECONDS = 600
_ACCOUNTS = Resource("/api/v1", "serviceaccounts")


class MetricsGuard:
    def __init__(self, api: Api, now: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._now = now
        # By a token's hash, when it was last found to have the right.
        self._admitted: LRUCache[bytes, float] = LRUCache(256)
        self._turns = asyncio.Semaphore(_REVIEWS_AT_ONCE)

    async def __call__(self, headers: Mapping[str, str]) -> tuple[int, str] | None:
        """A status and a reason, unless the caller may read."""
        token = headers.get(TOKEN_HEADER) or bearer_token(headers.get("authorization", ""))
        try:
            if 0 < len(token) <= MAX_TOKEN_LENGTH and await self._admits(token):
                return None
        except (KubeError, TimeoutError) as error:
            structlog.get_logger().warning("cannot review a token", error=str(error) or "timed out")
            return 503, "the API server did not review the token; this pod's log says why"
        # Not 401, which through the proxy would make a client sign in again.
        return 403, f"{REFUSAL} that may get metrics.gpuslice.io, as the account {ACCOUNT} may"

    async def _admits(self, token: str) -> bool:
        key = hashlib.sha256(token.encode()).digest()
        age = self._now() - self._admitted.get(key, -inf)
        if age < TRUST_SECONDS:
            return True
        try:
            async with asyncio.timeout(_REVIEW_SECONDS), self._turns:
                allowed = await self._review(token)
        except (KubeError, TimeoutError):
            if age < OUTAGE_SECONDS:
                return True
            raise
        if allowed:
            self._admitted[key] = self._now()
        else:
            self._admitted.pop(key, None)
        return allowed

    async def _review(self, token: str) -> bool:
        user = await user_of(self._api, token)
        return user is not None and await may(self._api, user, _RIGHT)


class MetricsTokens:
    """Short-lived tokens of `ACCOUNT`, so that no agent is shown a user's own credential."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._tokens: TTLCache[str, str] = TTLCache(64, _TOKEN_SECONDS / 2)

    async def of(self, namespace: str) -> str:
        if (token := self._tokens.get(namespace)) is None:
            path = _ACCOUNTS.path(ACCOUNT, namespace, "token")
            made = await ask(self._api, path, {"expirationSeconds": _TOKEN_SECONDS})
            token = self._tokens[namespace] = made.token
        return token
