"""The device plugin for tokens, one ID each. It finds its container as the slices' plugin does."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from gpuslice.kube.pods import containers_of
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointError, read_checkpoint
from gpuslice_nodeagent.kubelet.edits import ContainerEdits, Mount
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.kubelet.pod_resources import list_pods
from gpuslice_nodeagent.metering.reading import Tenant, tenants_of
from gpuslice_nodeagent.pods.identify import KnownPod, Unidentified, identify
from gpuslice_nodeagent.pods.retry import patiently
from gpuslice_nodeagent.pods.watch import NodePods, PodRecord
from gpuslice_nodeagent.settings.tokens import TokenSettings
from gpuslice_nodeagent.tokens.governor import Governor, limit_of

SOCKET_NAME = "gpuslice-tokens.sock"
_OWNER = "gpuslice.io/token-owner"


class TokenPlugin:
    def __init__(
        self,
        settings: TokenSettings,
        paths: KubeletPaths,
        pods: NodePods,
        governor: Governor,
        patience_seconds: float,
    ) -> None:
        self.resource = settings.tariff.resource
        self._settings = settings
        self._paths = paths
        self._pods = pods
        self._governor = governor
        self._patience_seconds = patience_seconds

    async def devices(self) -> AsyncIterator[Mapping[str, bool]]:
        yield {f"token-{number}": True for number in range(self._settings.count)}
        await asyncio.Event().wait()

    async def prefer(
        self, available: Sequence[str], required: Sequence[str], count: int
    ) -> Sequence[str]:
        return required

    async def allocate(self, ids: Sequence[str]) -> ContainerEdits:
        tenant = await patiently(lambda: self._look(len(ids)), self._patience_seconds)
        core = tenant.slices[0].core if tenant.slices else 0
        if reason := self._settings.tariff.shortfall(len(ids), len(tenant.slices), core):
            raise Refused(f"{tenant}: {reason}")
        return ContainerEdits(
            mounts=[self._announce(tenant)], annotations={_OWNER: "/".join(tenant.key)}
        )

    async def pre_start(self, ids: Sequence[str]) -> None:
        try:
            entries = read_checkpoint(self._paths.checkpoint, self.resource)
        except CheckpointError as error:
            raise Refused(str(error)) from error
        await self._pods.synced.wait()
        tenants = tenants_of(self._pods.live.value, ())
        for entry in entries:
            if entry.device_ids == frozenset(ids):
                key = entry.pod_uid, entry.container
                if entry.annotations.get(_OWNER) != "/".join(key) or key not in tenants:
                    raise Refused("these tokens were meant for another pod; recreate this one")
                self._announce(tenants[key])

    def _announce(self, tenant: Tenant) -> Mount:
        try:
            return self._governor.announce(tenant).limits_mount()
        except OSError as error:
            raise Refused(f"cannot write the container's limits: {error}") from error

    async def _look(self, count: int) -> Tenant | Unidentified:
        listed = await list_pods(self._paths.pod_resources, self.resource)
        checkpoint = read_checkpoint(self._paths.checkpoint, self.resource)
        records = await self._pods.read()
        found = identify(count, listed, checkpoint, map(self._in_tokens, records.values()))
        if isinstance(found, Unidentified):
            return found
        uid = found.pod.uid
        if found.pod.gone:
            raise Refused(
                f"pod {records[uid].stored.metadata.key} has been deleted or has finished"
            )
        return tenants_of({uid: records[uid]}, ())[uid, found.container]

    def _in_tokens(self, record: PodRecord) -> KnownPod:
        tenants = (Tenant(record.stored, each.name) for each, _ in containers_of(record.stored))
        return replace(record.pod, slots={t.name: limit_of(t, self.resource) for t in tenants})
