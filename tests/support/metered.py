"""An agent's meter and metrics on a clock of the test's own."""

from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
from prometheus_client import generate_latest

from gpuslice.domain import names
from gpuslice.domain.allocation import encode_allocation
from gpuslice.domain.inventory import Gpu, Inventory, Share
from gpuslice.domain.pod_labels import DEFAULT_KEYS
from gpuslice.domain.quantity import GI
from gpuslice.kube.pods import first_allocation_of
from gpuslice_nodeagent.metering.metrics import UseCollector
from gpuslice_nodeagent.metering.reading import CardReading, Reading, metered_containers
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.pods.watch import PodRecord
from tests.support.grants import allocation_on, slice_limits


def inventory_of(node, model="H100", cards=2):
    gpus = (
        Gpu(uuid=f"GPU-{node}-{minor}", minor=minor, model=model, memory_bytes=80 * GI)
        for minor in range(cards)
    )
    return Inventory(gpus=tuple(gpus))


def asking(name, core, gibibytes):
    return {"name": name, "resources": {"limits": slice_limits(gibibytes * 1024, core)}}


def bound_pod(key, node, core, gibibytes, *, card=0, start=None, init=(), **metadata):
    """The manifest of a pod whose container `main` has one slice."""
    namespace, name = key.split("/")
    manifest = {
        "metadata": {"namespace": namespace, "name": name, "uid": f"uid-{name}"} | metadata,
        "spec": {
            "nodeName": node,
            "initContainers": list(init),
            "containers": [asking("main", core, gibibytes)],
        },
        "status": {"startTime": start and datetime.fromtimestamp(start, UTC).isoformat()},
    }
    allocation = allocation_on(manifest, node, [f"GPU-{node}-{card}"])
    annotations = metadata.get("annotations", {})
    manifest["metadata"]["annotations"] = annotations | {
        names.ALLOCATION: encode_allocation(allocation)
    }
    return manifest


class MeteredNode:
    """One run of an agent. Its first reading is the first after its start."""

    def __init__(self, name, model="H100", interval=60):
        self.name, self.inventory, self._interval = name, inventory_of(name, model), interval
        self.now, self.reading, self._known = 0, Reading(), {}
        self.checkpoint = []
        self._pods = SimpleNamespace(live=Latest({}))
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        self.collector = UseCollector(
            name, self._pods, lambda: (self.inventory, self.reading), frozenset(DEFAULT_KEYS), clock
        )

    def read(self, now, *uses, **card):
        """Each use is a manifest, a percent of compute and GiB. `card` describes every card."""
        card = {"core_known": True, "untraced_bytes": 0} | card
        cards = {gpu.uuid: CardReading(**card) for gpu in self.inventory.gpus if gpu.in_service}
        records = {}
        for manifest, core, gibibytes in uses:
            uid = manifest["metadata"]["uid"]
            record = records[uid] = self._record(manifest)
            if core or gibibytes:
                uuid = record.allocation.grant_for("main").slices[0].uuid
                cards[uuid].granted[uid, "main"] = Share(core, int(gibibytes * GI))
        self._pods.live.value = records
        containers = metered_containers(records, self.checkpoint, self.inventory)
        self.now, self.reading = now, Reading(now, containers, cards)
        self.collector.record(self._interval)

    def _record(self, manifest):
        if id(manifest) not in self._known:
            stored = msgspec.convert(manifest, NodePod)
            has_slice = names.ALLOCATION in stored.metadata.annotations
            record = PodRecord(None, first_allocation_of(stored) if has_slice else "none", stored)
            self._known[id(manifest)] = manifest, record
        return self._known[id(manifest)][1]

    def text(self):
        return generate_latest(self.collector).decode()

    def values(self, name, **labels):
        return [
            sample.value
            for family in self.collector.collect()
            for sample in family.samples
            if sample.name == f"gpuslice_{name}" and labels.items() <= sample.labels.items()
        ]
