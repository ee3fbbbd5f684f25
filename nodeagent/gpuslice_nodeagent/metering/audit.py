"""Holds the allocations against what the kubelet handed out and what runs on the cards.

A finding gives no amounts, so that it stays the same for as long as its cause does.
"""

from collections.abc import Iterable, Iterator, Mapping

from gpuslice.domain import names
from gpuslice.domain.allocation import RecordError
from gpuslice.kube.pods import first_allocation_of
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.metering.debounce import STEP_BYTES
from gpuslice_nodeagent.metering.reading import Reading
from gpuslice_nodeagent.pods.receipts import handed_out
from gpuslice_nodeagent.pods.watch import PodRecord


def audit_hand_overs(
    pods: Mapping[str, PodRecord], checkpoint: Iterable[CheckpointEntry]
) -> Iterator[str]:
    entries = {(entry.pod_uid, entry.container): entry for entry in checkpoint}
    for uid, record in pods.items():
        # The kubelet drops a pod from its checkpoint before the API server does.
        if not record.pod.started or record.stored.metadata.deletion_timestamp:
            continue
        key = record.stored.metadata.key
        held = [entries.get((uid, name)) for name, slots in record.pod.slots.items() if slots]
        if None in held:
            yield f"pod {key} started without the agent, so it has no slice; recreate the pod"
        elif held:
            try:
                recorded = first_allocation_of(record.stored)
            except RecordError:
                recorded = None
            if recorded is None or any(handed_out(e) != recorded for e in filter(None, held)):
                yield (
                    f"the kubelet handed pod {key} another slice than its {names.ALLOCATION} "
                    "says; recreate the pod"
                )


def audit_processes(reading: Reading) -> Iterator[str]:
    for uuid, card in reading.cards.items():
        for key in card.ungranted:
            yield (
                f"{reading.containers[key]} uses {uuid}, which it was not granted; delete the pod, "
                "and hide cards from other pods with --device-list-strategy volume-mounts"
            )
        if sum(share.memory_bytes for share in card.host_processes.values()) >= STEP_BYTES:
            yield (
                f"processes of no pod hold memory on {uuid}; find them with nvidia-smi on the "
                "node and stop them, or cordon the card"
            )
        if reading.untraced_beyond_grants(uuid) >= STEP_BYTES:
            yield (
                f"memory that no process accounts for is in use on {uuid}, and is kept from new "
                "pods; give a pod that uses managed memory a whole card, or reset an empty card"
            )
        if card.unseen:
            yield f"the agent cannot see the processes on {uuid}; run it with hostPID"
