"""Which quotas are in force, once each name and each namespace belongs to one team."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from msgspec import structs

from gpuslice.domain.team_tree import HELD, Fault, grow, held
from gpuslice.kube.elastic_quotas import COMPOSITE, KOORDINATOR, QUEUES, ElasticQuota

_NOTHING = "this one limits nothing"


def resolve(quotas: Iterable[ElasticQuota]) -> list[ElasticQuota]:
    """The same quotas. Those in force make a tree, with no name or namespace in it twice."""
    ordered = sorted(quotas, key=_seniority)
    # A cluster whose tree is only about CPUs has no teams on that account.
    has_tree = any(it.is_in_a_tree and it.limits_gpus for it in ordered)
    owners: dict[str, ElasticQuota] = {}
    named: dict[str, ElasticQuota] = {}
    resolved = []
    for each in ordered:
        counts = each.limits_gpus or (has_tree and each.is_in_a_tree)
        kept = _named_once(named, _without(owners, each if counts else replace(each, quota=None)))
        resolved.append(kept)
        if kept.quota:
            named[kept.quota.name] = kept
            owners |= dict.fromkeys(kept.quota.namespaces, kept)
    parents = {name for name, each in named.items() if each.may_be_parent}
    tree = grow([each.quota for each in resolved if each.quota], parents)
    return [
        each.with_faults(tree.quotas[each.quota.name], *tree.faults.get(each.quota.name, ()))
        if each.quota
        else each
        for each in resolved
    ]


def _seniority(each: ElasticQuota) -> tuple[int, str, str, str]:
    """A composite quota comes first, as in nos. Koordinator prefers a namespace's namesake."""
    metadata = each.metadata
    of_a_tree = 2 if metadata.name == metadata.namespace else 3
    rank = {COMPOSITE: 0, KOORDINATOR: of_a_tree, QUEUES: 3}.get(each.resource, 1)
    return rank, metadata.creation_timestamp or "", metadata.key, each.resource.prefix


def _without(owners: Mapping[str, ElasticQuota], each: ElasticQuota) -> ElasticQuota:
    """The quota, less the namespaces that others have."""
    taken = [it for it in each.quota.namespaces if it in owners] if each.quota else []
    if not (each.quota and taken):
        return each
    cause, quota = f"namespace {taken[0]} is already under {owners[taken[0]].title}", each.quota
    left = tuple(it for it in quota.namespaces if it not in owners)
    if not (left or quota.nameable):
        return each.with_faults(None, Fault(cause, _NOTHING))
    if quota.nameable:  # Their pods may still name it, and no others may on that account.
        quota = structs.replace(quota, open_to=frozenset(taken).union(quota.open_to or ()))
    outcome = "for its other namespaces" if left else "for the pods that name it"
    fault = Fault(cause, f"this one stays in force {outcome}")
    return each.with_faults(structs.replace(quota, namespaces=left), fault)


def _named_once(named: Mapping[str, ElasticQuota], each: ElasticQuota) -> ElasticQuota:
    """The later of two keeps its namespaces, under a name that no pod or child can spell."""
    if not (each.quota and (first := named.get(each.quota.name))):
        return each
    cause = f"{first.title} already makes a team called {each.quota.name}"
    if not each.quota.namespaces:
        return each.with_faults(None, Fault(cause, _NOTHING))
    name = f"{each.quota.name} ({each.resource.crd_name}/{each.metadata.key})"
    quota = structs.replace(held(each.quota), name=name, nameable=False)
    return each.with_faults(quota, Fault(cause, HELD))
