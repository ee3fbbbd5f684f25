"""`doctor`'s account of what holds each node's slices to their memory."""

from collections import defaultdict

from gpuslice.domain.inventory import SIMULATED_NOTE, Control
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.findings import Check, warning
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.limits import by_means

FIX = (
    "Set the chart's agent.isolation to auto. Then let the node pull HAMi-core's image, name a "
    "mirror of it in agent.isolationImage, or install driver 615 or later."
)


def check_limits(snapshot: Snapshot) -> Check:
    nodes = defaultdict[tuple[str, bool], list[str]](list)
    for name in sorted(snapshot.devices.keys() & snapshot.nodes.keys()):
        if (inventory := snapshot.state(name).inventory) and inventory.gpus:
            limits = inventory.enforcement
            enforced = limits.memory is Control.ENFORCED
            how = by_means(limits) if enforced else "not enforced"
            why = limits.note and f" ({limits.note})"
            # A provider that was named shows what it does once a pod has run under it.
            lacking = limits.provider == "none" and limits.note not in ("", SIMULATED_NOTE)
            nodes[f"memory limits are {how}{why}", lacking].append(name)
    said = {key: f"On {listed(names, 3)}, {key[0]}." for key, names in nodes.items()}
    findings = [warning(sentence, FIX) for (_, lacking), sentence in said.items() if lacking]
    others = " ".join(sentence for (_, lacking), sentence in said.items() if not lacking)
    return Check(name="limits", subject=others or "No node enforces a limit.", findings=findings)
