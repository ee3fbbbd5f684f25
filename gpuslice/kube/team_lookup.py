"""Which team a namespace is in, for those who do not watch the quotas."""

import asyncio
from http import HTTPStatus

import msgspec

from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.elastic_quotas import QUOTA_KINDS, ElasticQuota, QuotaObject, read_quota, resolve
from gpuslice.kube.informer import list_all
from gpuslice.kube.resources import Resource

# Nothing depends on the answer, so nothing waits long for it.
TIMEOUT_SECONDS = 1.0


async def team_of(api: Api, namespace: str) -> str | None:
    """Empty if no quota is in force there, and None if that cannot be learnt."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            found = [it for kind in QUOTA_KINDS for it in await _quotas(api, kind, namespace)]
    except (KubeError, TimeoutError, msgspec.DecodeError, RecursionError):
        return None
    quotas = (it.quota for it in resolve(found) if it.quota)
    return next((it.name for it in quotas if namespace in it.namespaces), "")


async def has_nameable_team(api: Api) -> bool | None:
    """Whether a pod's label could name one. None if that cannot be learnt."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            found = [it for kind in QUOTA_KINDS for it in await _quotas(api, kind, "")]
    except (KubeError, TimeoutError, msgspec.DecodeError, RecursionError):
        return None
    return any(it.quota and it.quota.nameable for it in resolve(found))


async def _quotas(api: Api, resource: Resource, namespace: str) -> list[ElasticQuota]:
    # A composite quota can be anywhere.
    scope = namespace if QUOTA_KINDS[resource] == "ElasticQuota" else ""
    try:
        return [
            read_quota(resource, it) for it in await list_all(api, resource, QuotaObject, scope)
        ]
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return []
