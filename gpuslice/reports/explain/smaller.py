"""The largest request, short of a pod's own, with which it would start now.

Each size is tried as a pod: on the scheduler's books, the nodes' totals, and the namespace's
ResourceQuotas and LimitRanges.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.demand import ContainerDemand
from gpuslice.domain.quantity import MI
from gpuslice.domain.request import GpuRequest, RequestError, normal_form
from gpuslice.kube.objects import Resources
from gpuslice.kube.resource_quotas import thousandths
from gpuslice.reports.base import listed
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.limit_ranges import out_of_range
from gpuslice.reports.explain.newcomer import Newcomer
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.quotas import NamespaceLimits

_MOST_CONTAINERS = 3


def size_advice(dry_run: DryRun, new: Newcomer, nodes: Sequence[str]) -> Iterator[str]:
    """Only GPU resources may rule out `nodes`."""
    if new.holdup or new.pod.spec.scheduling_gates:
        return
    limits = dry_run.limits.get(new.pod.metadata.namespace, NamespaceLimits())
    # A pod's request cannot be edited, so another pod takes its place.
    without_it = limits.charged(new.pod, -1) if new.exists else limits
    containers = sorted(new.demand.containers, key=_size, reverse=True)
    for container in containers[:_MOST_CONTAINERS]:
        search = _Search(dry_run, new, container, nodes, without_it)
        if (request := search.largest()) is None:
            continue
        which = f", for container {container.name}" if containers[1:] else ""
        yield f"This would fit now{which}: {_spelled(request, container.request)}"
        if limits.objection(_asking(new.pod, container.name, request)):
            yield "Delete the pod that waits first, as it counts against a ResourceQuota."
        elif new.pod.metadata.uid in dry_run.reservations:
            yield "Delete the pod that waits first, as room is reserved for it."
        if limits.unread:
            yield f"That size ignores {listed(sorted(limits.unread), 2)}, which you may not list."
        return


def _size(container: ContainerDemand) -> tuple[int, ...]:
    request = container.request
    return request.count, request.memory_ratio, request.memory_bytes, request.core


def _spelled(request: GpuRequest, instead_of: GpuRequest) -> str:
    """With every resource that has to change."""
    amounts = normal_form(request)
    if instead_of.count == 1:
        del amounts[names.GPU_SHARED]
    if instead_of.core:
        amounts.setdefault(names.GPU_CORE, "0")
    return ", ".join(f"{resource}: {amount}" for resource, amount in amounts.items())


def _asking(pod: ExplainedPod, name: str, request: GpuRequest) -> ExplainedPod:
    """As the webhook would leave it."""

    def changed(own: Resources) -> Resources:
        requests, limits = (
            {key: it for key, it in side.items() if key not in names.SLICE_RESOURCES}
            | normal_form(request)
            for side in (own.requests, own.limits)
        )
        return Resources(requests=requests, limits=limits)

    init, main = (
        [replace(it, resources=changed(it.resources)) if it.name == name else it for it in some]
        for some in (pod.spec.init_containers or (), pod.spec.containers or ())
    )
    return replace(pod, spec=replace(pod.spec, init_containers=init, containers=main))


class _Search:
    """For one container. It keeps the most memory, and then the most compute."""

    def __init__(
        self,
        dry_run: DryRun,
        new: Newcomer,
        container: ContainerDemand,
        nodes: Sequence[str],
        limits: NamespaceLimits,
    ) -> None:
        self._dry_run, self._new, self._container = dry_run, new, container
        self._all_nodes, self._limits = nodes, limits
        # Those that have had room for the largest size so far.
        self._nodes = nodes

    def largest(self) -> GpuRequest | None:
        asked = self._container.request
        if self._fits(asked):  # Its size is not the cause.
            return None
        for find in (self._fewer_cards, self._smaller_share):
            self._nodes = self._all_nodes
            request = find(asked)
            new = request and self._admitted(request)
            if new and self._dry_run.has_room(new, self._nodes):
                return request
        return None

    def _fewer_cards(self, asked: GpuRequest) -> GpuRequest | None:
        counts = range(1, asked.count if asked.memory_ratio == 100 else 1)
        return self._last_to_fit(counts, lambda it: replace(asked, count=it))

    def _smaller_share(self, asked: GpuRequest) -> GpuRequest | None:
        cores = range(self._least(names.GPU_CORE, 1) if asked.core else 0, asked.core + 1)
        lean = replace(asked, core=cores.start)
        if asked.memory_ratio:
            ratios = range(self._least(names.GPU_MEMORY_RATIO, 1) or 1, asked.memory_ratio + 1)
            found = self._last_to_fit(ratios, lambda it: replace(lean, memory_ratio=it))
        else:
            most = asked.memory_bytes
            sizes = range(self._least(names.GPU_MEMORY, MI) or 1, -(-most // MI) + 1)
            found = self._last_to_fit(
                sizes, lambda it: replace(lean, memory_bytes=min(it * MI, most))
            )
        return found and self._last_to_fit(cores, lambda it: replace(found, core=it))

    def _last_to_fit(self, amounts: range, sized: Callable[[int], GpuRequest]) -> GpuRequest | None:
        if not (amounts and self._fits(sized(amounts[0]))):
            return None
        fitting = bisect_left(amounts, True, 1, key=lambda it: not self._fits(sized(it)))
        return sized(amounts[fitting - 1])

    def _least(self, resource: str, unit: int) -> int:
        """For each card. A LimitRange would fill in its own amount for none at all."""
        rules = [rule for each in self._limits.ranges for rule in each.spec.limits or ()]
        if not any(resource in it.min | it.max | it.default | it.default_request for it in rules):
            return 0
        least = max(thousandths(it.min.get(resource, 1)) for it in rules)
        return max(1, -(-least // (1000 * unit * self._container.request.count)))

    def _admitted(self, request: GpuRequest) -> Newcomer | None:
        pod = _asking(self._new.pod, self._container.name, request)
        if self._limits.objection(pod) or any(out_of_range(pod, self._limits.ranges)):
            return None
        try:
            return Newcomer(self._new.title, pod)
        except RequestError:
            return None

    def _fits(self, request: GpuRequest) -> bool:
        if (new := self._admitted(request)) is None:
            return False
        refusals = self._dry_run.snapshot.scheduler.refusals(new.spec(""), self._nodes)
        refused = set[str]().union(*refusals.values())
        nodes = [it for it in self._nodes if it not in refused]
        for at, node in enumerate(nodes):
            if not self._dry_run.objection_beside(new.pod, node):
                self._nodes = nodes[at:]
                return True
        return False
