"""The device plugin for tokens, one ID each. It finds its container as the slices' plugin does."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from gpuslice.kube.pods import containers_of
from gpuslice_nodeagent.kubelet.edits import ContainerEdits, Mount
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.metering.reading import MeteredContainer, metered_containers
from gpuslice_nodeagent.pods.identify import KnownPod
from gpuslice_nodeagent.pods.lookup import find_container, owners_of
from gpuslice_nodeagent.pods.watch import NodePods, PodRecord
from gpuslice_nodeagent.settings.tokens import TokenSettings
from gpuslice_nodeagent.tokens.governor import Governor, limit_of

_OWNER = "gpuslice.io/token-owner"


class TokenPlugin:
    def __init__(
        self,
        settings: TokenSettings,
        paths: KubeletPaths,
        pods: NodePods,
        governor: Governor,
        identify_seconds: float,
    ) -> None:
        self.resource = settings.tariff.resource
        self._settings = settings
        self._paths = paths
        self._pods = pods
        self._governor = governor
        self._identify_seconds = identify_seconds

    async def devices(self) -> AsyncIterator[Mapping[str, bool]]:
        yield {f"token-{number}": True for number in range(self._settings.count)}
        await asyncio.Event().wait()

    async def prefer(
        self, available: Sequence[str], required: Sequence[str], count: int
    ) -> Sequence[str]:
        return required

    async def allocate(self, ids: Sequence[str]) -> ContainerEdits:
        container = await self._find(len(ids))
        core = container.slices[0].core if container.slices else 0
        if reason := self._settings.tariff.shortfall(len(ids), len(container.slices), core):
            raise Refused(f"{container}: {reason}")
        return ContainerEdits(
            mounts=[self._announce(container)], annotations={_OWNER: "/".join(container.key)}
        )

    async def pre_start(self, ids: Sequence[str]) -> None:
        owners = owners_of(self._paths, self.resource, ids)
        await self._pods.synced.wait()
        containers = metered_containers(self._pods.live.value, ())
        for entry in owners:
            key = entry.pod_uid, entry.container
            if entry.annotations.get(_OWNER) != "/".join(key) or key not in containers:
                raise Refused("these tokens were meant for another pod; recreate this one")
            self._announce(containers[key])

    def _announce(self, container: MeteredContainer) -> Mount:
        try:
            return self._governor.announce(container).limits_mount()
        except OSError as error:
            raise Refused(f"cannot write the container's limits: {error}") from error

    async def _find(self, count: int) -> MeteredContainer:
        found, records, _ = await find_container(
            self._paths, self._pods, self.resource, count, self._identify_seconds, self._in_tokens
        )
        uid = found.pod.uid
        if found.pod.gone:
            raise Refused(
                f"pod {records[uid].stored.metadata.key} has been deleted or has finished"
            )
        return metered_containers({uid: records[uid]}, ())[uid, found.container]

    def _in_tokens(self, record: PodRecord) -> KnownPod:
        containers = (
            MeteredContainer(record.stored, each.name) for each, _ in containers_of(record.stored)
        )
        return replace(record.pod, slots={t.name: limit_of(t, self.resource) for t in containers})
