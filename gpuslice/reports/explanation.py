"""Where a pod would go, or what keeps it off each node."""

from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.demand import Demand
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.request import RequestError
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.node_fit import node_objection
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.reports.advice import describe, gpu_advice
from gpuslice.reports.base import Report, listed
from gpuslice.reports.snapshot import Snapshot
from gpuslice.scheduling.pods import UnboundPod

MAX_REPLICAS_PLACED = 1000


class Verdict(StrEnum):
    BOUND = "bound"
    FITS = "fits"
    DOES_NOT_FIT = "does-not-fit"
    REFUSED = "refused"


class Spot(Report, kw_only=True):
    node: str
    minor: int
    uuid: str
    core: int
    memory_bytes: int


class Obstacle(Report, kw_only=True):
    reason: str
    about_gpus: bool
    nodes: list[str]


class Explanation(Report, kw_only=True):
    subject: str
    verdict: Verdict
    summary: str
    asks_for: list[str] = []
    placements: list[Spot] = []
    obstacles: list[Obstacle] = []
    advice: list[str] = []


def spots_of(snapshot: Snapshot, node: str, uid: str) -> list[Spot]:
    minors = {gpu.uuid: gpu.minor for gpu in snapshot.state(node).gpus}
    footprint = snapshot.ledger.footprints_on(node).get(uid)
    return [
        Spot(
            node=node,
            minor=minors.get(card, -1),
            uuid=card,
            core=s.core,
            memory_bytes=s.memory_bytes,
        )
        for card, s in (footprint.shares if footprint else ())
    ]


class Explainer:
    """Places pods in a snapshot. Each one that fits stays there, for the next to work around."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._neighbours: dict[str, list[Pod]] = {name: [] for name in snapshot.nodes}
        for pod in snapshot.pods.values():
            self._neighbours.get(pod.spec.node_name, []).append(pod)
            with suppress(RequestError):
                snapshot.ledger.learn(demand_of(pod))

    def explain(self, subject: str, pod: FullPod, replicas: int = 1) -> Explanation:
        """Raises RequestError for a pod that could run nowhere."""
        demand, scheduler = demand_of(pod), self._snapshot.scheduler
        objections = {name: self._objection(pod, name) for name in self._snapshot.nodes}
        placed: list[str] = []
        spots: list[Spot] = []
        tried = min(replicas, MAX_REPLICAS_PLACED)
        while len(placed) < tried:
            open_nodes = [name for name, objection in objections.items() if objection is None]
            uid = f"explained/{len(self._snapshot.pods)}"
            scheduler.filter(UnboundPod(uid=uid, demand=demand), open_nodes, 0, pick=True)
            if (hold := scheduler.ledger.get(uid)) is None:
                scheduler.pod_gone(uid, 0)
                break
            self._keep(pod, uid, hold.node, f"{subject} (from this file)")
            spots += spots_of(self._snapshot, hold.node, uid)
            placed.append(hold.node)
            objections[hold.node] = self._objection(pod, hold.node)

        several = len(demand.containers) > 1
        explanation = Explanation(
            subject=subject,
            verdict=Verdict.FITS if len(placed) == tried else Verdict.DOES_NOT_FIT,
            summary=_summary(placed, tried, replicas),
            asks_for=[
                describe(each.request) + (f" ({each.name})" if several else "")
                for each in demand.containers
            ],
            placements=spots,
        )
        if explanation.verdict is Verdict.FITS:
            return explanation
        return self._with_reasons(explanation, pod, demand, objections)

    def _objection(self, pod: FullPod, name: str) -> str | None:
        return node_objection(pod, self._snapshot.nodes[name], self._neighbours[name])

    def _keep(self, pod: FullPod, uid: str, node: str, title: str) -> None:
        metadata = replace(pod.metadata, namespace="", name=title)
        self._snapshot.pods[uid] = replace(pod, metadata=metadata)
        self._neighbours[node].append(pod)

    def _with_reasons(
        self, told: Explanation, pod: FullPod, demand: Demand, objections: dict[str, str | None]
    ) -> Explanation:
        snapshot, nodes = self._snapshot, sorted(objections)
        _, by_refusal = snapshot.ledger.placer.filter(demand, nodes) if nodes else ([], {})
        refusals = {node: refusal for refusal, some in by_refusal.items() for node in some}
        groups: dict[tuple[str, bool], list[str]] = {}
        only_cards: dict[Refusal, list[str]] = {}
        otherwise_fine = []
        for name in nodes:
            # A full node is also short of GPU totals, but its cards tell the better story.
            other = objections[name] and node_objection(
                pod,
                snapshot.nodes[name],
                self._neighbours[name],
                names.SLICE_RESOURCES.__contains__,
            )
            refusal = refusals.get(name)
            if refusal and (refusal.cause is Cause.NO_GPUS or not other):
                only_cards.setdefault(refusal, []).append(name)
                key = str(refusal).removeprefix("node(s) "), True
            else:
                reason = other or objections[name] or ""
                key = reason, not other or " of nvidia.com/" in reason
                if demand.containers and not refusal:
                    otherwise_fine.append((name, reason, bool(other)))
            groups.setdefault(key, []).append(name)

        obstacles = [
            Obstacle(reason=reason, about_gpus=about_gpus, nodes=some)
            for (reason, about_gpus), some in sorted(groups.items(), key=lambda g: -len(g[1]))
        ]
        advice = [*gpu_advice(snapshot, demand, only_cards), *_other_advice(otherwise_fine)]
        gpu_less = set(by_refusal.get(Refusal(Cause.NO_GPUS), ()))
        causes = [each for each in obstacles if not gpu_less.issuperset(each.nodes)]
        summary = told.summary
        if not causes:
            advice.append("No node offers GPUs. Run gpuslice doctor.")
        elif not any(each.about_gpus for each in causes):
            summary += "; the cause is not the GPU"
        return replace(told, summary=summary, obstacles=obstacles, advice=advice)


def _summary(placed: list[str], tried: int, replicas: int) -> str:
    where = listed(list(dict.fromkeys(placed)), 5)
    if not placed:
        return "fits on no node"
    if len(placed) < tried:
        return f"has room for {len(placed):,} of {replicas:,} pods, on {where}"
    if replicas == 1:
        return f"would go to {where}"
    which = "all" if tried == replicas else "at least"
    return f"has room for {which} {tried:,} pods, on {where}"


def _other_advice(nodes: list[tuple[str, str, bool]]) -> Iterator[str]:
    """About nodes whose cards have room: each with its objection, and whether it is not ours."""
    by_reason = {(reason, blameless): name for name, reason, blameless in reversed(nodes)}
    for (reason, blameless), name in list(by_reason.items())[:3]:
        if blameless:
            yield f"Node {name} has GPU room, but {reason}."
        else:
            yield f"Node {name} has GPU room that its status does not show. Run gpuslice doctor."
