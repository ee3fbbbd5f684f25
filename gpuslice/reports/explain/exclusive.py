"""Exclusive placement: each Job of a JobSet, or group of a LeaderWorkerSet, has a domain to itself.

Their webhooks write that as affinity, once the pods are made.
"""

from collections.abc import Hashable, Iterable, Mapping

from gpuslice.domain.gang_unit import JOBSET_EXCLUSIVE, LWS_EXCLUSIVE, follows_a_leader
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.newcomer import Newcomer
from gpuslice.reports.explain.pods import ExplainedPod

_JOB = tuple(
    f"jobset.sigs.k8s.io/{it}" for it in ("jobset-name", "replicatedjob-name", "job-index")
)
_GROUP = tuple(f"leaderworkerset.sigs.k8s.io/{it}" for it in ("name", "group-index"))

# Those with which it does not share a domain, and which of those it is.
_Tenant = tuple[Hashable, Hashable]


def exclusive_key(pod: ExplainedPod) -> str:
    annotations = pod.metadata.annotations
    name = JOBSET_EXCLUSIVE if follows_a_leader(annotations) else LWS_EXCLUSIVE
    return annotations.get(name, "")


class Exclusions:
    """For one trial of the `members`, which are by UID."""

    def __init__(self, dry_run: DryRun, members: Mapping[str, Newcomer]) -> None:
        self._dry_run = dry_run
        self._members = members
        # By key and value: the nodes of that domain, and its tenants before the trial.
        self._nodes: dict[tuple[str, str], list[str]] = {}
        self._tenants: dict[tuple[str, str], set[_Tenant]] = {}
        self._homes: dict[tuple[str, _Tenant], str] = {}
        for key in {exclusive_key(it.pod) for it in members.values()} - {""}:
            for name, node in dry_run.snapshot.nodes.items():
                if (value := node.metadata.labels.get(key)) is not None:
                    tenants = _tenants(dry_run.neighbours[name])
                    self._nodes.setdefault((key, value), []).append(name)
                    self._tenants.setdefault((key, value), set()).update(tenants)
                    self._homes |= {(key, it): value for it in tenants}

    def allows(self, pod: ExplainedPod, node: str) -> bool:
        if not ((key := exclusive_key(pod)) and (own := _tenant_of(pod))):
            return True
        view, members = self._dry_run.snapshot.view, self._members
        if (value := view.labels(node).get(key)) is None:
            return False
        if (key, own) in self._homes:
            return self._homes[key, own] == value
        seated = (uid for it in self._nodes[key, value] for uid in view.promises_on(it))
        tenants = _tenants(members[uid].pod for uid in seated if uid in members)
        return all(it == own or it[0] != own[0] for it in tenants | self._tenants[key, value])


def _tenants(pods: Iterable[ExplainedPod]) -> set[_Tenant]:
    return set(filter(None, map(_tenant_of, pods)))


def _tenant_of(pod: ExplainedPod) -> _Tenant | None:
    """A Job keeps clear of those of its priority, and a group of those of its namespace."""
    labels, namespace = pod.metadata.labels, pod.metadata.namespace
    for keys, rivals in ((_JOB, pod.spec.priority), (_GROUP, namespace)):
        if keys[0] in labels:
            return (keys, rivals), (namespace, *map(labels.get, keys))
    return None
