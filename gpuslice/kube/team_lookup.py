"""Which team a namespace is in, for those who do not watch the quotas."""

import asyncio
from http import HTTPStatus

import msgspec

from gpuslice.domain.team_tree import team_of_namespace
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.elastic_quotas import (
    COMPOSITE,
    KOORDINATOR,
    QUEUES,
    QUOTA_KINDS,
    ElasticQuota,
    QuotaObject,
    read_quota,
)
from gpuslice.kube.informer import list_all
from gpuslice.kube.optional import is_served
from gpuslice.kube.quota_teams import resolve
from gpuslice.kube.resources import Resource

# Nothing depends on the answer, so nothing waits long for it.
TIMEOUT_SECONDS = 1.0


async def team_of(api: Api, namespace: str) -> str | None:
    """Empty if no quota is in force there, and None if that cannot be learnt."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            kinds = (it for it in QUOTA_KINDS if it != QUEUES)  # A Queue has no namespaces.
            found = [it for kind in kinds for it in await _quotas(api, kind, namespace)]
    except (KubeError, TimeoutError, msgspec.DecodeError, RecursionError):
        return None
    return team_of_namespace((it.quota for it in resolve(found) if it.quota), namespace)


async def has_nameable_team(api: Api) -> bool | None:
    """Whether a pod's label could name one. None if that cannot be learnt."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            found = [it for kind in QUOTA_KINDS for it in await _quotas(api, kind, "")]
    except (KubeError, TimeoutError, msgspec.DecodeError, RecursionError):
        return None
    return any(it.quota and it.quota.nameable for it in resolve(found))


async def _quotas(api: Api, resource: Resource, namespace: str) -> list[ElasticQuota]:
    # Those that list their namespaces can be anywhere.
    scope = "" if resource in (COMPOSITE, KOORDINATOR) else namespace
    try:
        return [
            read_quota(resource, it) for it in await list_all(api, resource, QuotaObject, scope)
        ]
    except ApiError as error:
        # The API server also forbids a kind that it does not have.
        if error.status != HTTPStatus.NOT_FOUND and await is_served(api, resource):
            raise
        return []


async def has_any_quota(api: Api) -> bool:
    """True too if that cannot be learnt."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return any([await _quotas(api, kind, "") for kind in QUOTA_KINDS])
    except (KubeError, TimeoutError, msgspec.DecodeError, RecursionError):
        return True
