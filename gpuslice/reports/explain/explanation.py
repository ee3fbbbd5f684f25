"""What `explain` answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum

from gpuslice.domain import names
from gpuslice.domain.quantity import readable_bytes
from gpuslice.domain.reasons import Reason
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.kube.autoscalers import HOSTNAME
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.marks import marks_of
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.reports.base import Report, counted, listed
from gpuslice.reports.explain.advice import describe
from gpuslice.reports.explain.newcomer import Newcomer, Placed
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.snapshot import Snapshot

NO_ROOM = "fits on no node"
# A refusal is worded for kube-scheduler's "3 node(s) had ...".
_PRESENT = {
    "are": "is",
    "had": "has",
    "did": "does",
    "ran": "runs",
    "need": "needs",
    "attach": "attaches",
}

_WHICH = {
    Reason.RECLAIMED: "to take back its team's min",
    Reason.REBALANCED: "of teams far over their fair share",
    Reason.PREEMPTED: "of lower priority",
    Reason.BURST: "from memory beyond their request",
}
_UNUSED = {Reason.DISPLACED: "labelled as opportunistic", Reason.IDLE: "past the idle timeout"}


class Verdict(StrEnum):
    BOUND = "bound"
    FITS = "fits"
    DOES_NOT_FIT = "does-not-fit"
    REFUSED = "refused"
    EVICTED = "evicted"


class Spot(Report, kw_only=True):
    node: str
    minor: int
    uuid: str
    core: int
    memory_bytes: int

    @property
    def sentence(self) -> str:
        # A minor of -1 is a card that the Device no longer lists.
        card = f"gpu-{self.minor}" if self.minor >= 0 else self.uuid
        if not self.memory_bytes:  # Its size is unknown.
            return f"all of {card} of {self.node}"
        compute = f" and {self.core}% of the compute" if self.core else ""
        return f"{readable_bytes(self.memory_bytes)}{compute} on {card} of {self.node}"


class Obstacle(Report, kw_only=True):
    reason: str
    about_gpus: bool
    nodes: list[str]

    @property
    def sentence(self) -> str:
        nodes, (verb, _, rest) = self.nodes, self.reason.partition(" ")
        who = (
            f"Each of {len(nodes):,} nodes ({listed(nodes, 3)})"
            if nodes[1:]
            else f"Node {nodes[0]}"
        )
        return f"{who} {_PRESENT.get(verb, verb)} {rest}."


class Explanation(Report, kw_only=True):
    subject: str
    verdict: Verdict
    summary: str
    asks_for: list[str] = []
    placements: list[Spot] = []
    evicts: list[str] = []
    # With --without-node: the node that the pod has now.
    leaves: str = ""
    # The webhook's.
    warnings: list[str] = []
    obstacles: list[Obstacle] = []
    advice: list[str] = []


def refused(subject: str, summary: str) -> Explanation:
    return Explanation(subject=subject, verdict=Verdict.REFUSED, summary=summary)


def outcome(
    snapshot: Snapshot, new: Newcomer, placed: Sequence[Placed], wanted: int, tried: int
) -> Explanation:
    """`placed` includes the pods that are bound already."""
    evicts = [victim for each in placed for victim in each.victims]
    summary = _summary([each.node for each in placed], tried, wanted)
    if evicts:
        which = _why_evicted({reason for each in placed for reason in each.reasons})
        summary += f", by evicting {counted(len(evicts), 'pod')} {which}"
    elif any(each.waits for each in placed):
        summary += ", once terminating pods have gone"
    if any(each.needs_cut for each in placed):
        summary += ", once the reconciler has had a card partitioned"
    return Explanation(
        subject=new.title,
        verdict=Verdict.FITS if placed and len(placed) == tried else Verdict.DOES_NOT_FIT,
        summary=summary,
        asks_for=list(_asks_for(new.pod)),
        placements=[spot for each in placed for spot in spots_of(snapshot, each.node, each.uid)],
        evicts=evicts,
    )


def _why_evicted(reasons: set[Reason]) -> str:
    unused = [text for reason, text in _UNUSED.items() if reason in reasons]
    if not (others := reasons - _UNUSED.keys()):
        return " or ".join(unused)
    which = next((_WHICH[it] for it in _WHICH if it in others), "of lower priority")
    return ", or ".join([which, *unused])


def spots_of(snapshot: Snapshot, node: str, uid: str) -> list[Spot]:
    minors = {gpu.uuid: gpu.minor for gpu in snapshot.state(node).gpus}
    promise = snapshot.view.promises_on(node).get(uid)
    return [
        Spot(
            node=node,
            minor=minors.get(card, -1),
            uuid=card,
            core=s.core,
            memory_bytes=s.memory_bytes,
        )
        for card, s in (promise.footprint.shares if promise else ())
    ]


def held_back(pod: ExplainedPod, *, should_start: bool) -> Iterator[str]:
    """Reasons that no node shows for a pod of the cluster to wait."""
    scheduled = next((c for c in pod.status.conditions if c.type == "PodScheduled"), None)
    scheduler = pod.spec.scheduler_name
    if pod.spec.scheduling_gates:
        yield _gates(pod)
    elif demand_of(pod).containers and scheduler != names.SCHEDULER_NAME:
        yield f"It names the scheduler {scheduler}, which can place it only with our extender."
    elif scheduled is None:
        yield f"The scheduler {scheduler} has not tried it yet. If that lasts, run gpuslice doctor."
    elif scheduled.reason == "SchedulerError":
        yield f"The scheduler's last try failed: {scheduled.message}"
    elif str(Refusal(Cause.BACKING_OFF)) in scheduled.message:
        yield (
            "It waits for up to 10 minutes, because the pods that it replaces were evicted for "
            "staying over their GPU memory grant. Raise its request, or have it use less."
        )
    elif should_start:
        yield (
            "It should be bound within 15 s of having room. If not, the cause is one that explain "
            "does not see, such as a node's limit on volumes, or room kept for a gang or a more "
            f"urgent pod. The scheduler last said: {scheduled.message}"
        )


def caveats(pod: ExplainedPod) -> Iterator[str]:
    """What could still keep a new pod waiting, though it has room."""
    if pod.spec.scheduling_gates:
        yield _gates(pod)
    rules = {
        "pod affinity": pod.pod_affinity.required,
        "anti-affinity to pods of other nodes": any(
            it.topology_key != HOSTNAME for it in pod.pod_anti_affinity.required_terms
        ),
        "spread constraints": pod.spreads("DoNotSchedule"),
        "volume claims": pod.volume_claims,
        "resource claims' constraints and rarer selectors": pod.spec.resource_claims,
    }
    if unchecked := [name for name, present in rules.items() if present]:
        yield f"This answer does not consider its {listed(unchecked, len(rules))}."


def _gates(pod: ExplainedPod) -> str:
    gates = [gate.name for gate in pod.spec.scheduling_gates or ()]
    return f"It waits until these scheduling gates are removed: {', '.join(gates)}"


def asked_by(gang: Sequence[Pod]) -> list[str]:
    """A row for each kind of member, the commonest first."""
    if not gang[1:]:
        return list(_asks_for(gang[0]))
    kinds = Counter(" and ".join(_asks_for(pod)) or "no GPU" for pod in gang)
    return [
        f"{asked}, for {f'each of {count:,} pods' if count > 1 else '1 pod'}"
        for asked, count in kinds.most_common()
    ]


def _asks_for(pod: Pod) -> Iterator[str]:
    containers = demand_of(pod).containers
    for each in containers:
        yield describe(each.request) + (f" ({each.name})" if containers[1:] else "")
    if containers and (core := marks_of(pod.metadata).spare_core):
        yield f"{core}% of compute that others leave unused, as an opportunistic pod"
    for resource, thousandths in requests_of(pod).items():
        if resource.startswith("nvidia.com/"):
            yield f"{thousandths // 1000} of {resource}"


def _summary(nodes: list[str], tried: int, wanted: int) -> str:
    where = listed(list(dict.fromkeys(nodes)), 5)
    if not nodes:
        return NO_ROOM
    if len(nodes) < tried:
        return f"has room for {len(nodes):,} of {wanted:,} pods, on {where}"
    if wanted == 1:
        return f"would go to {where}"
    which = "all" if tried == wanted else "at least"
    return f"has room for {which} {tried:,} pods, on {where}"
