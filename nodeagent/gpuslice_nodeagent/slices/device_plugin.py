"""The device plugin for gpu.shared. It serves the kubelet, and finds which container is meant."""

import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import Histogram

from gpuslice.domain import names
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation.manager import provider_of
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointError, read_checkpoint
from gpuslice_nodeagent.kubelet.edits import ContainerEdits
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.node.latest import follow_any
from gpuslice_nodeagent.pods.lookup import find_container, owners_of
from gpuslice_nodeagent.pods.receipts import handed_out, wrong_owner
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.slices.prepare import Preparer, Recipient, key_of, own_grant
from gpuslice_nodeagent.slices.slots import preferred_slots, slot_health

# A preference is only advice, and the kubelet admits nothing while it waits.
_PREFER_SECONDS = 1
# The kubelet allocates as soon as it has the preference.
_PREFERENCE_LIFE_SECONDS = 1

_ALLOCATE_SECONDS = Histogram("gpuslice_agent_allocate_seconds", "Time spent in Allocate.")


@dataclass(frozen=True, slots=True)
class _Preference:
    """The IDs last preferred, and for whom."""

    ids: frozenset[str]
    recipient: Recipient
    expires: float


class SlicePlugin:
    resource = names.GPU_SHARED

    def __init__(
        self,
        settings: AgentSettings,
        paths: KubeletPaths,
        monitor: Monitor,
        pods: NodePods,
        preparer: Preparer,
    ) -> None:
        self._preparer = preparer
        self._settings = settings
        self._paths = paths
        self._monitor = monitor
        self._pods = pods
        self._preference: _Preference | None = None

    async def devices(self) -> AsyncIterator[Mapping[str, bool]]:
        listed, held = None, set[str]()
        async for _ in follow_any(self._monitor.latest, self._pods.live):
            with contextlib.suppress(CheckpointError):
                entries = read_checkpoint(self._paths.checkpoint, self.resource)
                live = (entry for entry in entries if self._pods.may_be_live(entry.pod_uid))
                held = {slot for entry in live for slot in entry.device_ids}
            if (health := slot_health(self._monitor.inventory.gpus, held)) != listed:
                yield (listed := health)

    async def prefer(
        self, available: Sequence[str], required: Sequence[str], count: int
    ) -> Sequence[str]:
        self._preference = None
        try:
            recipient = await self._find(count, _PREFER_SECONDS)
            _, grant = own_grant(recipient)
        except Refused:
            return required
        ids = preferred_slots([piece.uuid for piece in grant.slices], available, required, count)
        self._preference = _Preference(
            frozenset(ids), recipient, time.monotonic() + _PREFERENCE_LIFE_SECONDS
        )
        return ids

    async def allocate(self, ids: Sequence[str]) -> ContainerEdits:
        with _ALLOCATE_SECONDS.time():
            seconds = self._settings.identify_seconds
            recipient = self._take_preference(ids) or await self._find(len(ids), seconds)
            return await self._preparer.container_edits(recipient)

    async def pre_start(self, ids: Sequence[str]) -> None:
        owners = owners_of(self._paths, self.resource, ids)
        if reason := wrong_owner(owners):
            raise Refused(reason)
        for entry in owners:
            given = handed_out(entry)
            grant = given.grant_for(entry.container) if given else None
            await self._preparer.before_start(entry.pod_uid, grant, provider_of(entry))

    def _take_preference(self, ids: Sequence[str]) -> Recipient | None:
        """The kubelet admits nothing between its two calls, so one search serves both."""
        preference, self._preference = self._preference, None
        if (
            preference
            and preference.ids == frozenset(ids)
            and time.monotonic() < preference.expires
        ):
            return (
                preference.recipient
                if self._pods.may_be_live(preference.recipient.pod.uid)
                else None
            )
        return None

    async def _find(self, count: int, seconds: float) -> Recipient:
        found, records, checkpoint = await find_container(
            self._paths, self._pods, self.resource, count, seconds
        )
        # Receipts outlast a restart of the agent, which its memory of annotations does not.
        receipts = {entry.pod_uid: given for entry in checkpoint if (given := handed_out(entry))}
        holders = {entry.pod_uid for entry in checkpoint} - {found.pod.uid}
        return Recipient(
            found.pod,
            records[found.pod.uid].stored,
            found.container,
            receipts.get(found.pod.uid, records[found.pod.uid].allocation),
            {
                key_of(record.pod): record.holding(receipts.get(uid))
                for uid, record in records.items()
                if uid in holders and not record.pod.gone
            },
        )
