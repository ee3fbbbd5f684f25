"""Read what surrounds a pod that was written for KAI."""

import re
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

import msgspec

from gpuslice.domain.gang import KAI
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, ApiError, Json
from gpuslice.kube.gangs import POD_GROUPS
from gpuslice.kube.resources import NAMESPACES, PRIORITY_CLASSES, Resource
from gpuslice_extender.webhook.documents import mapping_at, mappings_at, value_at
from gpuslice_extender.webhook.kai.owners import Owner, owner_from
from gpuslice_extender.webhook.kai.translation import (
    RUN_AI_QUEUE,
    PriorityClass,
    Surroundings,
    classes_named,
    is_taken_over,
    project_queue,
    stated_queue,
)
from gpuslice_extender.webhook.kai.unheeded import POD_GROUP
from gpuslice_extender.webhook.new_pod import NewPod
from gpuslice_extender.webhook.teams import Teams

MAX_OWNERS = 8
_QUEUES = Resource(f"/apis/{KAI}/v2", "queues")
_DEFAULT_QUEUE = "default-queue"
_API_VERSION = re.compile(r"([a-z0-9][a-z0-9.-]{0,252}/)?v[0-9][a-z0-9]{0,20}")


class Reader:
    def __init__(self, api: Api, teams: Teams, declared: Sequence[Json] = ()) -> None:
        """`declared` are objects that count as if they were applied."""
        self._api = api
        self._teams = teams
        self._declared = declared

    async def surroundings(
        self, pod: NewPod, namespace: str, owners: Sequence[Owner] | None
    ) -> Surroundings:
        """`owners` is for a pod that does not exist yet, and whose owners may not."""
        name = pod.metadata.annotations.get(POD_GROUP, "").strip()
        group = await self._find(POD_GROUPS[KAI], name, namespace)
        near = Surroundings(
            owners=await self._owners(pod, namespace) if owners is None else owners,
            pod_group=None if group is None else mapping_at(group, "spec"),
        )
        classes = {}
        for name in dict.fromkeys(classes_named(pod, near)):
            found = await self._find(PRIORITY_CLASSES, name)
            if found and type(value := found.get("value", 0)) is int:
                policy = found.get("preemptionPolicy", PriorityClass.preemption_policy)
                classes[name] = PriorityClass(value, str(policy))
        falls_back = is_taken_over(pod) and not stated_queue(pod, near)
        queue = await self._fallback(pod, near, namespace) if falls_back else ""
        return replace(near, classes=classes, fallback_queue=queue)

    async def _fallback(self, pod: NewPod, near: Surroundings, namespace: str) -> str:
        """Only a Queue that exists, since a pod that names a missing one waits."""
        labels = mapping_at(await self._find(NAMESPACES, namespace), "metadata", "labels")
        for name in (project_queue(pod, near), str(labels.get(RUN_AI_QUEUE, ""))):
            if await self._find(_QUEUES, name):
                return name
        is_there = await self._find(_QUEUES, _DEFAULT_QUEUE)
        return _DEFAULT_QUEUE if is_there and not await self._teams.of_namespace(namespace) else ""

    async def _owners(self, pod: NewPod, namespace: str) -> list[Owner]:
        """One that we may not read ends the chain, and is known only by its kind."""
        owners: list[Owner] = []
        references: list[Json] = msgspec.to_builtins(pod.metadata.owner_references)
        while references and len(owners) < MAX_OWNERS:
            reference = next((it for it in references if it.get("controller")), references[0])
            known, found = owner_from(reference), None
            if resource := _resource_of(known):
                found = await self._find(resource, str(reference.get("name")), namespace)
            if value_at(found, "metadata", "uid") != reference.get("uid"):
                found = None
            owners.append(owner_from(found) if found else known)
            references = mappings_at(found, "metadata", "ownerReferences")
        return owners

    async def _find(self, resource: Resource, name: str, namespace: str = "") -> Json | None:
        if not is_name(name):
            return None
        for each in reversed(self._declared):
            own = mapping_at(each, "metadata")
            is_near = not namespace or own.get("namespace", namespace) == namespace
            if is_near and (_resource_of(owner_from(each)), own.get("name")) == (resource, name):
                return each
        try:
            body = await self._api.find(resource, name, namespace)
            return None if body is None else mapping_at(msgspec.json.decode(body))
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
        except (msgspec.DecodeError, RecursionError):
            pass
        return None


def _resource_of(owner: Owner) -> Resource | None:
    """By the usual plural, which every kind has that the chart lets us read."""
    version, kind = owner.api_version, owner.kind.lower()
    if not (_API_VERSION.fullmatch(version) and re.fullmatch("[a-z][a-z0-9]{0,62}", kind)):
        return None
    plural = kind + ("es" if kind.endswith("s") else "s")
    return Resource(f"/apis/{version}" if "/" in version else f"/api/{version}", plural)
