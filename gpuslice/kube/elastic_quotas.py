"""A quota of any kind as a team: Koordinator's, scheduler-plugins', nos's, and KAI's Queue."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import msgspec
from msgspec import structs

from gpuslice.domain import names
from gpuslice.domain.quantity import Quantity
from gpuslice.domain.quota_entries import Reading, parse_quota, read_entries
from gpuslice.domain.team_quota import ANY_NAMESPACE, TeamQuota
from gpuslice.domain.team_tree import Fault
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Json
from gpuslice.kube.kai_queues import read_queue
from gpuslice.kube.objects import Fields, KubeObject, Metadata
from gpuslice.kube.quota_annotations import (
    ROOT_QUOTA,
    THE_REST,
    annotated,
    unheeded_metadata,
    words_in,
)
from gpuslice.kube.resources import Resource
from gpuslice.kube.salvage import UNREADABLE, cause_of

ELASTIC_QUOTAS = Resource("/apis/scheduling.x-k8s.io/v1alpha1", "elasticquotas")
COMPOSITE = Resource("/apis/nos.nebuly.com/v1alpha1", "compositeelasticquotas")
KOORDINATOR = Resource("/apis/scheduling.sigs.k8s.io/v1alpha1", "elasticquotas")
QUEUES = Resource("/apis/scheduling.run.ai/v2", "queues")
QUOTA_KINDS = {
    COMPOSITE: "CompositeElasticQuota",
    ELASTIC_QUOTAS: "ElasticQuota",
    Resource("/apis/nos.nebuly.com/v1alpha1", "elasticquotas"): "ElasticQuota",
    KOORDINATOR: "ElasticQuota",
    QUEUES: "Queue",
}
RECORD_VERSION = 1
# Koordinator charges it for the pods that have no other.
DEFAULT_QUOTA = "koordinator-default-quota"

T = TypeVar("T")


class QuotaObject(KubeObject):
    # Decoded later, so that one malformed quota cannot spoil a whole list.
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    status: msgspec.Raw = msgspec.Raw(b"{}")


class _Spec(Fields):
    """The record of the last good spec."""

    version: int = RECORD_VERSION
    namespaces: list[str] = []
    min: dict[str, Quantity] = {}
    max: dict[str, Quantity] = {}


class _Status(Fields):
    used: dict[str, Quantity] = {}


@dataclass(frozen=True, kw_only=True)
class ElasticQuota:
    """A quota of any kind, a Queue among them."""

    resource: Resource
    metadata: Metadata
    # Its spec, else the last good one, else what can be read of it. None if it is not in force.
    quota: TeamQuota | None
    # The last spec that could be read whole, as it is stored in an annotation. It may be empty.
    record: str = ""
    faults: tuple[Fault, ...] = ()
    # Its fields, labels and annotations that have no effect here.
    unheeded: tuple[str, ...] = ()
    used: dict[str, Quantity]

    @property
    def kind(self) -> str:
        return QUOTA_KINDS[self.resource]

    @property
    def title(self) -> str:
        return f"{self.kind} {self.metadata.key}"

    @property
    def problem(self) -> str:
        """What is wrong with it, and what holds meanwhile."""
        outcomes = list(dict.fromkeys(it.outcome for it in self.faults))
        outcomes = [it for it in outcomes if it != THE_REST] or outcomes
        causes = [it.cause for it in self.faults]
        return "; ".join(causes + (outcomes if self.quota else outcomes[-1:]))

    @property
    def unheeded_warning(self) -> str:
        return f"gpuslice does not honour {', '.join(self.unheeded)}" if self.unheeded else ""

    @property
    def limits_gpus(self) -> bool:
        return bool(self.quota and (self.quota.resources or self.quota.user_max))

    @property
    def is_in_a_tree(self) -> bool:
        return bool(self.quota and (self.quota.nameable or self.quota.parent))

    @property
    def may_be_parent(self) -> bool:
        says_so = self.metadata.labels.get(names.QUOTA_IS_PARENT) == "true"
        return self.resource == QUEUES or (self.resource == KOORDINATOR and says_so)

    @property
    def meaning(self) -> object:
        """All that does not change with its status."""
        return self.metadata.uid, self.quota, self.faults, self.unheeded, self.may_be_parent

    def with_faults(self, quota: TeamQuota | None, *faults: Fault) -> Self:
        return replace(self, quota=quota, faults=self.faults + faults)


def read_quota(resource: Resource, stored: QuotaObject, remembered: str = "") -> ElasticQuota:
    """`remembered` is the record of an earlier version, which may not have been stored yet."""
    metadata, used, record = stored.metadata, {}, ""
    with suppress(*UNREADABLE):
        used = msgspec.json.decode(stored.status, type=_Status).used
    if resource == QUEUES:
        metadata = structs.replace(metadata, namespace="")
        quota, faults, unheeded = read_queue(metadata, stored.spec)
    elif resource == KOORDINATOR and metadata.name == ROOT_QUOTA:
        # It stands for the whole cluster, and Koordinator reads nothing from it.
        return ElasticQuota(resource=resource, metadata=metadata, quota=None, used=used)
    else:
        reading, record, unheeded = _read_spec(resource, stored)
        quota, outcome = reading.quota, _outcome(resource, reading)
        if reading.faults and (good := _last_good(resource, metadata, remembered)):
            (quota, record), outcome = good, "the last good version stays in force"
        faults = [Fault(cause, outcome) for cause in reading.faults[:1]]
    if resource == KOORDINATOR:
        # One whose list of namespaces is lost must not count as one that has none.
        open_to = frozenset[str]() if any(_listed_by(metadata)) else None
        quota = structs.replace(quota, nameable=True, weight=quota.max or None, open_to=open_to)
        if quota.name == DEFAULT_QUOTA and quota.resources:
            quota = structs.replace(quota, namespaces=(ANY_NAMESPACE,))
    quota, more = annotated(quota, metadata)
    unheeded += unheeded_metadata(metadata, is_koordinators=resource == KOORDINATOR)
    return ElasticQuota(
        resource=resource,
        metadata=metadata,
        quota=quota if quota.namespaces or quota.nameable else None,
        record=record,
        faults=(*faults, *more),
        unheeded=tuple(unheeded),
        used=used,
    )


def _read_spec(resource: Resource, stored: QuotaObject) -> tuple[Reading, str, list[str]]:
    """Each field alone, so that a bad one voids no other. Only a whole reading has a record.

    Last come the fields that we do not know.
    """
    metadata = stored.metadata
    faults = [metadata.unreadable] if metadata.unreadable else []

    def decode(text: msgspec.Raw | bytes, kind: type[T], where: str) -> T | None:
        try:
            return msgspec.json.decode(text, type=kind)
        except UNREADABLE as error:
            faults.append(f"{where}: {cause_of(error)}")
            return None

    fields = decode(stored.spec, dict[str, msgspec.Raw], "spec") or {}
    if "max" not in fields and (unknown := sorted(fields.keys() - _Spec.__struct_fields__)):
        faults.append(f"spec has no max, and {unknown[0][:80]!r} is not one of its fields")
    # Whatever has been lost so far could have been the max.
    is_lost = faults and "max" not in fields
    most = None if is_lost else decode(fields.get("max", b"{}"), Json, "spec.max")
    least = decode(fields.get("min", b"{}"), Json, "spec.min") or {}
    listed = decode(fields.get("namespaces", b"[]"), list[Any], "spec.namespaces") or []
    listed = _listed_by(metadata) if resource == KOORDINATOR else listed
    namespaces = [it for it in listed if isinstance(it, str) and is_name(it)]
    if resource == COMPOSITE and not (namespaces and namespaces == listed):
        faults.append("spec.namespaces must list the names of namespaces")
    if resource == KOORDINATOR and namespaces != listed:
        faults.append(f'annotation {names.QUOTA_NAMESPACES} must list namespaces, as ["a", "b"]')
    known = {"min", "max", *["namespaces"] * (resource == COMPOSITE)}
    unheeded = [f"spec.{it[:80]}" for it in sorted(fields.keys() - known)]
    reading = read_entries(*_team(resource, metadata, namespaces), least, most)
    if faults := faults + reading.faults:
        return structs.replace(reading, faults=faults), "", []
    spec = _Spec(namespaces=namespaces, min=_quantities(least), max=_quantities(most or {}))
    return reading, msgspec.json.encode(spec).decode(), unheeded


def _listed_by(metadata: Metadata) -> list[str]:
    return words_in(metadata.annotations.get(names.QUOTA_NAMESPACES, ""))


def _quantities(written: Json) -> dict[str, Quantity]:
    """Those of resources that we ignore may be anything."""
    return {name: it for name, it in written.items() if type(it) in (str, int, float)}


def _last_good(
    resource: Resource, metadata: Metadata, remembered: str
) -> tuple[TeamQuota, str] | None:
    for text in (remembered, metadata.annotations.get(names.LAST_GOOD, "")):
        with suppress(*UNREADABLE):
            spec = msgspec.json.decode(text, type=_Spec)
            quota = parse_quota(*_team(resource, metadata, spec.namespaces), spec.min, spec.max)
            named = _has_pods(resource, quota) and all(map(is_name, quota.namespaces))
            # One that limited no GPU would leave the team with no limit.
            if spec.version == RECORD_VERSION and named and quota.resources:
                return quota, msgspec.json.encode(spec).decode()
    return None


def _team(resource: Resource, metadata: Metadata, listed: list[str]) -> tuple[str, list[str]]:
    """Its name and its namespaces."""
    if resource == COMPOSITE:
        return metadata.key, listed
    if resource == KOORDINATOR:
        return metadata.name, listed + [metadata.name] * (metadata.name == metadata.namespace)
    return metadata.namespace, [metadata.namespace]


def _has_pods(resource: Resource, quota: TeamQuota) -> bool:
    return bool(quota.namespaces) or resource == KOORDINATOR


def _outcome(resource: Resource, reading: Reading) -> str:
    if not (_has_pods(resource, reading.quota) and reading.quota.resources):
        return "it limits nothing"
    if not reading.held:
        return THE_REST
    held = " and ".join(map(str, reading.held))
    return f"until it is corrected the team's max of {held} is 0, so new pods that need them wait"
