"""The nodes that a pod's volumes rule out, and its rules about the pods of other nodes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from gpuslice.domain.text import is_name
from gpuslice.kube.api import ApiError
from gpuslice.kube.fit.clashes import Match, clash_in_topology, counts_towards, may_depend_on
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.resources import VOLUME_CLAIMS
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.scheduling.view import View


class Tie(NamedTuple):
    nodes: Collection[str]
    # What to say after "the node".
    objection: str
    # What to say after the pod's name, if no node is left. Empty if an eviction could undo it.
    holdup: str = ""


async def ties_of(
    pod: ExplainedPod, pods: Iterable[ExplainedPod], view: View, reader: Reader
) -> list[Tie]:
    """`pods` are the cluster's. What cannot be known rules out no node."""
    bound = [it for it in pods if it.spec.node_name]
    ties = [
        *[tie for claim in pod.volume_claims if (tie := await _claim(claim, view, reader))],
        *_affinity(pod, bound, view),
        *_spread(pod, bound, view),
    ]
    return [tie for tie in ties if tie.nodes]


async def _claim(key: str, view: View, reader: Reader) -> Tie | None:
    namespace, name = key.split("/", 1)
    try:
        allowed = view.matching(await reader.rules_of_claim(key))
        exists = allowed or (
            is_name(name) and await reader.api.find(VOLUME_CLAIMS, name, namespace)
        )
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    trouble = "has no volume that any node can mount" if exists else "does not exist"
    return Tie(
        {*view.node_names}.difference(allowed),
        f"does not reach the volume of its claim {name[:253]}",
        f"waits for its volume claim {name[:253]}, which {trouble}",
    )


def _where(view: View, key: str, holds: Callable[[str | None], bool]) -> set[str]:
    return {node for node in view.node_names if holds(view.labels(node).get(key))}


def _values(view: View, key: str, pods: Iterable[ExplainedPod]) -> list[str]:
    values = (view.labels(it.spec.node_name).get(key) for it in pods)
    return [it for it in values if it is not None]


def _affinity(pod: ExplainedPod, bound: list[ExplainedPod], view: View) -> Iterator[Tie]:
    keys = sorted({term.topology_key for term in pod.pod_affinity.required_terms})
    wanted = [it for it in bound if may_depend_on(pod, it)] if keys else []
    # The first of its kind may go anywhere.
    for key in keys if wanted or not may_depend_on(pod, pod) else ():
        yield Tie(
            {*view.node_names} - _where(view, key, {*_values(view, key, wanted)}.__contains__),
            "does not meet the pod's required pod affinity",
            "waits for a pod that its required pod affinity names",
        )
    for key in sorted({term.topology_key for term in pod.pod_anti_affinity.required_terms}):
        rivals = (it for it in bound if clash_in_topology(pod, it, {key: ""}) is Match.YES)
        yield Tie(
            _where(view, key, {*_values(view, key, rivals)}.__contains__),
            "does not meet the pod's required anti-affinity",
        )


def _spread(pod: ExplainedPod, bound: list[ExplainedPod], view: View) -> Iterator[Tie]:
    for spread in pod.spread_constraints("DoNotSchedule"):
        key, suitable = spread.topology_key, view.suitable(pod.node_rules)
        near = (it for it in bound if it.spec.node_name in suitable)
        staying = (it for it in near if not it.metadata.deletion_timestamp)
        counts = Counter(
            _values(view, key, (it for it in staying if counts_towards(spread, pod, it)))
        )
        domains = {it for node in suitable if (it := view.labels(node).get(key)) is not None}
        most = min((counts[it] for it in domains), default=0) + spread.max_skew
        allowed = {it for it in domains if counts[it] + counts_towards(spread, pod, pod) <= most}
        yield Tie(
            {*suitable} - _where(view, key, allowed.__contains__),
            "does not meet the pod's spread constraint",
        )
