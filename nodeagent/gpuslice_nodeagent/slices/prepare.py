"""Prepare a grant for a container, however that container was identified."""

from collections.abc import Mapping
from dataclasses import dataclass

import structlog

from gpuslice.domain import names
from gpuslice.domain.allocation import Allocation, Grant
from gpuslice.domain.inventory import Gpu
from gpuslice_nodeagent.handover.controller import HandOverController
from gpuslice_nodeagent.handover.edits import hand_over
from gpuslice_nodeagent.handover.frameworks import fractions, own_variables
from gpuslice_nodeagent.hardware.unified_memory import node_ram_bytes
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation.limiter import Limiter
from gpuslice_nodeagent.isolation.manager import IsolationManager, hides_rest_of_card
from gpuslice_nodeagent.kubelet.edits import ContainerEdits
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.pods.identify import KnownPod
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.pods.receipts import receipt
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.isolation import NONE
from gpuslice_nodeagent.slices.admission import objection

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Recipient:
    """The container that is to get its grant."""

    pod: KnownPod
    stored: NodePod
    container: str
    # For this pod and each other one that holds slices: its allocation, or why that is unknown.
    allocation: Allocation | str
    others: Mapping[str, Allocation | str]


class Preparer:
    def __init__(
        self,
        monitor: Monitor,
        pods: NodePods,
        hand_over: HandOverController,
        isolation: IsolationManager,
        limiter: Limiter,
    ) -> None:
        self._limiter = limiter
        self._monitor = monitor
        self._pods = pods
        self._hand_over = hand_over
        self._isolation = isolation

    async def before_start(self, pod_uid: str, grant: Grant | None, provider: str) -> None:
        """Before each start of a container that was given this grant, under this provider."""
        await self._hand_over.before_start(piece.uuid for piece in (grant.slices if grant else ()))
        if grant:
            await self._limiter.admit(pod_uid, grant, self._pods.live.value)
        if provider != NONE:
            await self._pods.synced.wait()
            if not (grant and (record := self._pods.live.value.get(pod_uid))):
                raise Refused("its pod has been deleted or has finished")
            gpus = self._monitor.inventory.gpus
            await self._isolation.before_start(record.stored, grant, gpus, provider)

    async def container_edits(self, recipient: Recipient) -> ContainerEdits:
        allocation, grant = own_grant(recipient)
        key, inventory = key_of(recipient.pod), self._monitor.inventory
        admitted = []
        for other_key, other in recipient.others.items():
            if isinstance(other, str):
                raise Refused(f"pod {key}: any card may be in use by pod {other_key} ({other})")
            admitted.append(other)
        if reason := objection(allocation, admitted, inventory):
            raise Refused(f"pod {key}: {reason}")
        gpus = {gpu.uuid: gpu for gpu in inventory.gpus}
        chosen = self._hand_over.chosen
        if chosen.needed_handler and not recipient.stored.spec.runtime_class_name:
            raise Refused(f"pod {key}: it names no RuntimeClass, so it would get no card here")
        edits = hand_over(recipient.pod.uid, grant, gpus, chosen, self._hand_over.control_nodes())
        edits += await self._isolation.container_edits(recipient.stored, grant, inventory.gpus)
        edits.envs |= self._sizing(recipient.stored, grant, gpus, alone=hides_rest_of_card(edits))
        edits.annotations.update(receipt(allocation, recipient.container))
        cards = [piece.uuid for piece in grant.slices]
        log.info("slice handed over", pod=key, container=recipient.container, gpus=cards)
        return edits

    def _sizing(
        self, pod: NodePod, grant: Grant, gpus: Mapping[str, Gpu], *, alone: bool
    ) -> dict[str, str]:
        """A container that is `alone` sees its grant as the whole card."""
        totals = {uuid: gpu.memory_bytes for uuid, gpu in gpus.items()}
        totals |= {
            uuid: max(totals[uuid], node_ram_bytes())
            for uuid in self._monitor.sizeless & gpus.keys()
        }
        envs = fractions(
            (piece.memory_bytes, piece.memory_bytes if alone else totals[piece.uuid])
            for piece in grant.slices
        )
        annotation = pod.metadata.annotations.get(names.FRAMEWORKS, "")
        own = {variable.name for variable in pod.container(grant.container).env}
        return envs | own_variables(annotation, envs[names.POOL_FRACTION_ENV], own)


def own_grant(recipient: Recipient) -> tuple[Allocation, Grant]:
    key = key_of(recipient.pod)
    if recipient.pod.gone:
        raise Refused(f"pod {key} has been deleted or has finished")
    if isinstance(recipient.allocation, str):
        raise Refused(f"pod {key}: {recipient.allocation}")
    grant = recipient.allocation.grant_for(recipient.container)
    if grant is None:
        raise Refused(f"pod {key}: its allocation has nothing for container {recipient.container}")
    return recipient.allocation, grant


def key_of(pod: KnownPod) -> str:
    return f"{pod.namespace}/{pod.name}"
