"""A live cluster's nodes, GPU pods and quotas, as a workload."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import ceil

from gpuslice.domain.demand import Demand, Role
from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Api
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.informer import list_all
from gpuslice.kube.moves import consent_of
from gpuslice.kube.nodes import host_allocatable, traits_of
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.resources import NAMESPACES
from gpuslice.reports.snapshot import Snapshot, read_with_pods
from gpuslice.sim.workload.jobs import TimedPod, Workload
from gpuslice.sim.workload.quota_file import with_pods
from gpuslice.sim.workload.trace import TraceNode, TracePod

# A pod that has just come says nothing of how long it will run.
LEAST_RUN_SECONDS = 600


async def read_cluster(api: Api, now: float) -> Workload:
    """`now` is in seconds since 1970."""
    snapshot, pods = await read_with_pods(api, FullPod)
    namespaces = (each.metadata for each in await list_all(api, NAMESPACES, KubeObject))
    consents = {each.name: consent_of(each) for each in namespaces}
    if not (nodes := list(_nodes(snapshot))):
        raise UserError("the cluster has no card in service on a node that takes pods")
    cards = Counter(gpu.memory_bytes for it in nodes for gpu in it.inventory.gpus if gpu.in_service)
    sizes = [size for size, _ in cards.most_common()]
    in_order = sorted(pods, key=lambda it: (it.metadata.creation_timestamp or "", it.metadata.key))
    timed = [it for pod in in_order if (it := _pod(snapshot, pod, sizes, consents, int(now)))]
    quotas = [each.quota for each in snapshot.quotas if each.quota]
    return Workload(nodes, timed, with_pods(quotas, {it.team for it in timed}))


def _nodes(snapshot: Snapshot) -> Iterator[TraceNode]:
    for name, node in sorted(snapshot.nodes.items()):
        inventory = snapshot.state(name).inventory
        gpus = sum(gpu.in_service for gpu in inventory.gpus) if inventory else 0
        if not (inventory and gpus) or node.spec.unschedulable:
            continue
        # Pods without a slice are not replayed. They stay where they are.
        others = [it for it in snapshot.view.footprints_on(name).values() if not it.shares]
        cpu, ram = host_allocatable(node)
        yield TraceNode(
            name=name,
            # Zero would mean no limit.
            cpu_millis=cpu and max(cpu - sum(it.cpu_millis for it in others), 1),
            ram_bytes=ram and max(ram - sum(it.ram_bytes for it in others), 1),
            gpus=gpus,
            model=inventory.model or "",
            live=(inventory, traits_of(node)),
        )


def _pod(
    snapshot: Snapshot,
    pod: FullPod,
    sizes: Sequence[int],
    consents: Mapping[str, bool | None],
    now: int,
) -> TimedPod | None:
    spec = unbound_pod(pod)
    if pod.metadata.deletion_timestamp or not spec.demand.containers:
        return None
    promise = snapshot.view.promise(spec.uid)
    held = promise.footprint.shares if promise else ()
    cards = (snapshot.view.gpu(pod.spec.node_name, card) for card, _ in held)
    gpus, core, memory = _size(spec.demand, [*(it.memory_bytes for it in cards if it), *sizes])
    consent = consents.get(spec.namespace) if spec.movable is None else spec.movable
    created, charged = min(spec.created, now), snapshot.view.teams_of(spec)
    return TimedPod(
        request=TracePod(
            cpu_millis=spec.demand.cpu_millis,
            ram_bytes=spec.demand.ram_bytes,
            gpus=gpus,
            core=core,
            memory=memory,
            live=spec.demand,
            rules=spec.rules,
        ),
        created=created,
        # A pod that is seen at some moment is, on average, halfway through its run.
        run_time=max(2 * (now - created), LEAST_RUN_SECONDS),
        priority=spec.priority,
        may_preempt=spec.may_preempt,
        team=charged[0] if spec.marks.team in charged[:1] else spec.namespace,
        gang=spec.membership.name if spec.membership else "",
        movable=consent if spec.controller else False,
    )


def _size(demand: Demand, card_sizes: Sequence[int]) -> tuple[int, int, int]:
    """Cards, and the percent of compute and memory of each, on the first size that would do."""
    lasting = [it for it in demand.containers if it.role is not Role.INIT] or demand.containers[:1]
    requests = [each.request for each in lasting]
    most = max(it.memory_bytes for it in requests)
    size = next((it for it in card_sizes if it >= most), most) or 1
    core = sum(it.count * it.core for it in requests)
    memory = sum(it.count * (it.memory_ratio or 100 * it.memory_bytes / size) for it in requests)
    gpus = max(*(it.count for it in requests), ceil(max(core, memory) / 100))
    return gpus, ceil(core / gpus), ceil(memory / gpus)
