"""Teams' quotas from a file, read as the extender reads them from the API server."""

from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuslice.domain.errors import UserError
from gpuslice.domain.names import LAST_GOOD
from gpuslice.domain.team_quota import ANY_NAMESPACE, TeamQuota
from gpuslice.domain.text import is_name
from gpuslice.formats.yaml_reader import YamlLimits
from gpuslice.kube.api import Json
from gpuslice.kube.elastic_quotas import (
    QUEUES,
    QUOTA_KINDS,
    ElasticQuota,
    QuotaObject,
    read_quota,
)
from gpuslice.kube.quota_teams import resolve
from gpuslice.kube.resources import Resource
from gpuslice.reports.base import listed
from gpuslice.reports.explain.manifests import objects_in, title_of
from gpuslice.sim.workload.jobs import DEFAULT_TEAM

_KINDS = {kind.lower(): kind for kind in QUOTA_KINDS.values()}
_MOST_NAMED = 5


def read_quotas(
    path: Path, teams: Collection[str], tell: Callable[[str], None] = lambda _: None
) -> list[TeamQuota]:
    """`teams` are those of the pods. `tell` hears of whatever in the file has no effect."""
    try:
        with path.open("rb") as file:
            objects = [
                (_resource_of(it), it) for it in objects_in(file.read(YamlLimits().size + 1))
            ]
        quotas = resolve(_read(resource, it) for resource, it in objects if resource)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    for each in quotas:
        if each.faults:
            raise UserError(f"{path}: {each.title}: {each.faults[0].cause}")
    if not (in_force := with_pods([each.quota for each in quotas if each.quota], teams)):
        raise UserError(f"{path} has no ElasticQuota with a min or max of GPUs, and no Queue")
    owned = {namespace for quota in in_force for namespace in quota.namespaces}
    loose = [] if ANY_NAMESPACE in owned else sorted(set(teams) - owned)
    if len(loose) == len(set(teams)):
        raise UserError(
            f"{path} has no quota for any pod: a quota's namespace, or its name in a tree, must be "
            f"a pod's team, and those are {listed(sorted(teams), _MOST_NAMED)}"
        )
    for note in _notes(quotas, [title_of(it) for resource, it in objects if not resource]):
        tell(f"{path}: {note}")
    if loose:
        tell(f"{path} has no quota for the pods of {listed(loose, _MOST_NAMED)}")
    return in_force


def _resource_of(document: Json) -> Resource | None:
    """None for an object that was not meant as a quota."""
    kind, version = document["kind"], document.get("apiVersion")
    if not (meant := get_close_matches(kind[:80].strip().lower(), _KINDS, 1, 0.85)):
        return None
    if kind not in QUOTA_KINDS.values():
        raise UserError(f"{kind[:80]!r} is not a kind; write {_KINDS[meant[0]]}")
    versions = {it.api_version: it for it, its in QUOTA_KINDS.items() if its == kind}
    if version is None or str(version) in versions:
        return versions.get(str(version)) or next(iter(versions.values()))
    if QUEUES in versions.values() and "run.ai" not in str(version).lower():
        return None  # Volcano has a Queue too.
    known = " or ".join(versions)
    raise UserError(f"{title_of(document)}: its apiVersion is {str(version)[:80]!r}; write {known}")


def _read(resource: Resource, document: Json) -> ElasticQuota:
    try:
        stored = msgspec.json.decode(msgspec.json.encode(document), type=QuotaObject)
    except msgspec.ValidationError as error:
        raise UserError(f"{title_of(document)}: {error}") from None
    if unknown := sorted(document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}):
        raise UserError(f"{title_of(document)} has no field {unknown[0][:80]!r}")
    stored.metadata.namespace = stored.metadata.namespace or DEFAULT_TEAM
    # Else a malformed spec would be passed over for an earlier one.
    stored.metadata.annotations.pop(LAST_GOOD, None)
    quota = read_quota(resource, stored)
    if quota.quota and quota.quota.nameable and not is_name(quota.quota.name):
        raise UserError(f"{title_of(document)} needs a name of a to z, digits, - and .")
    return quota


def with_pods(quotas: list[TeamQuota], teams: Collection[str]) -> list[TeamQuota]:
    """A trace's pods have no labels, and their team is their namespace. It may name a leaf too."""
    taken = {it for quota in quotas for it in (quota.parent, *quota.namespaces)}
    return [
        replace(it, namespaces=(*it.namespaces, it.name))
        if it.nameable and it.name in teams and it.name not in taken
        else it
        for it in quotas
    ]


def _notes(quotas: list[ElasticQuota], others: list[str]) -> Iterator[str]:
    if others:
        yield f"skipped what is not a quota: {listed(others, _MOST_NAMED)}"
    if idle := [each.title for each in quotas if not each.quota]:
        yield f"skipped what limits no GPU: {listed(idle, _MOST_NAMED)}"
    ignored = (it for each in quotas if each.quota for it in (*each.unheeded, *each.quota.ignored))
    if fields := sorted(set(ignored)):
        yield f"gpuslice does not honour {listed(fields, 2 * _MOST_NAMED)}"
