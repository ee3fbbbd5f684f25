"""The ElasticQuotas of scheduler-plugins and nos, and which of them are in force."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from gpuslice.domain.names import LAST_GOOD, MIN_RUNTIME
from gpuslice.domain.quantity import Quantity
from gpuslice.domain.team_quota import (
    QuotaError,
    Reading,
    TeamQuota,
    parse_min_runtime,
    parse_quota,
    read_entries,
)
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, Json
from gpuslice.kube.objects import Fields, KubeObject, Metadata
from gpuslice.kube.optional import PatientInformer, run_beside_its_crd
from gpuslice.kube.resources import Resource
from gpuslice.kube.salvage import UNREADABLE, cause_of

ELASTIC_QUOTAS = Resource("/apis/scheduling.x-k8s.io/v1alpha1", "elasticquotas")
_COMPOSITE = Resource("/apis/nos.nebuly.com/v1alpha1", "compositeelasticquotas")
QUOTA_KINDS = {
    _COMPOSITE: "CompositeElasticQuota",
    ELASTIC_QUOTAS: "ElasticQuota",
    Resource("/apis/nos.nebuly.com/v1alpha1", "elasticquotas"): "ElasticQuota",
}
RECORD_VERSION = 1
_THE_REST = "the rest of it stays in force"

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
    resource: Resource
    metadata: Metadata
    # Its spec, else the last good one, else what can be read of it. None if it is not in force.
    quota: TeamQuota | None
    # The last spec that could be read whole, as it is stored in an annotation. It may be empty.
    record: str
    # What is wrong with it, and what holds meanwhile.
    causes: tuple[str, ...] = ()
    outcome: str = ""
    used: dict[str, Quantity]

    @property
    def kind(self) -> str:
        return QUOTA_KINDS[self.resource]

    @property
    def problem(self) -> str:
        return "; ".join((*self.causes, self.outcome))


def read_quota(resource: Resource, stored: QuotaObject, remembered: str = "") -> ElasticQuota:
    """`remembered` is the record of an earlier version, which may not have been stored yet."""
    metadata, used = stored.metadata, {}
    with suppress(*UNREADABLE):
        used = msgspec.json.decode(stored.status, type=_Status).used
    reading, record = _read_spec(resource, stored)
    quota, causes, outcome = reading.quota, reading.faults[:1], ""
    if causes and (good := _last_good(resource, metadata, remembered)):
        (quota, record), outcome = good, "the last good version stays in force"
    elif causes:
        outcome = _outcome(reading)
    if (text := metadata.annotations.get(MIN_RUNTIME)) is not None:
        try:
            quota = structs.replace(quota, min_runtime=parse_min_runtime(text))
        except QuotaError as error:
            causes.append(str(error))
            outcome = outcome or _THE_REST
    return ElasticQuota(
        resource=resource,
        metadata=metadata,
        quota=quota if quota.namespaces and quota.resources else None,
        record=record,
        causes=tuple(causes),
        outcome=outcome,
        used=used,
    )


def resolve(quotas: Iterable[ElasticQuota]) -> list[ElasticQuota]:
    """A namespace is in one team: a composite quota's, as in nos, or else the oldest quota's."""

    def seniority(each: ElasticQuota) -> tuple[bool, str, str, str]:
        created = each.metadata.creation_timestamp or ""
        return each.resource != _COMPOSITE, created, each.metadata.key, each.resource.prefix

    owners: dict[str, ElasticQuota] = {}
    resolved = []
    for each in sorted(quotas, key=seniority):
        resolved.append(kept := _without(owners, each))
        owners |= dict.fromkeys(kept.quota.namespaces if kept.quota else (), each)
    return resolved


class QuotaWatch:
    """Every kind of quota, whether its CRD is there yet or not."""

    def __init__(self, api: Api, on_change: Callable[[], None]) -> None:
        self.objects: dict[tuple[Resource, str], ElasticQuota] = {}
        self._api = api
        self._on_change = on_change
        self._informers = {
            it: PatientInformer(
                api, it, QuotaObject, partial(self._changed, it), partial(self._gone, it)
            )
            for it in QUOTA_KINDS
        }

    async def run(self) -> None:
        await asyncio.gather(
            *(run_beside_its_crd(self._api, *it) for it in self._informers.items())
        )

    async def wait_until_synced(self) -> None:
        for informer in self._informers.values():
            await informer.synced.wait()

    def _changed(self, resource: Resource, stored: QuotaObject) -> None:
        key = resource, stored.metadata.key
        remembered = self.objects[key].record if key in self.objects else ""
        self.objects[key] = read_quota(resource, stored, remembered)
        self._on_change()

    def _gone(self, resource: Resource, key: str, uid: str) -> None:
        self.objects.pop((resource, key), None)
        self._on_change()


def _without(owners: Mapping[str, ElasticQuota], each: ElasticQuota) -> ElasticQuota:
    """The quota, less the namespaces that others have."""
    taken = [it for it in each.quota.namespaces if it in owners] if each.quota else []
    if not (each.quota and taken):
        return each
    first = owners[taken[0]]
    cause = f"namespace {taken[0]} is already under {first.kind} {first.metadata.key}"
    causes = *each.causes, cause
    if not (left := tuple(it for it in each.quota.namespaces if it not in owners)):
        return replace(each, quota=None, causes=causes, outcome="this one limits nothing")
    outcome = each.outcome or "this one stays in force for its other namespaces"
    quota = structs.replace(each.quota, namespaces=left)
    return replace(each, quota=quota, causes=causes, outcome=outcome)


def _read_spec(resource: Resource, stored: QuotaObject) -> tuple[Reading, str]:
    """Each field alone, so that a bad one voids no other. Only a whole reading has a record."""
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
    namespaces = [it for it in listed if isinstance(it, str) and is_name(it)]
    if resource == _COMPOSITE and not (namespaces and namespaces == listed):
        faults.append("spec.namespaces must list the names of namespaces")
    reading = read_entries(*_team(resource, metadata, namespaces), least, most)
    if faults := faults + reading.faults:
        return structs.replace(reading, faults=faults), ""
    spec = _Spec(namespaces=namespaces, min=_quantities(least), max=_quantities(most or {}))
    return reading, msgspec.json.encode(spec).decode()


def _quantities(written: Json) -> dict[str, Quantity]:
    """Those of resources that we ignore may be anything."""
    return {name: it for name, it in written.items() if type(it) in (str, int, float)}


def _last_good(
    resource: Resource, metadata: Metadata, remembered: str
) -> tuple[TeamQuota, str] | None:
    for text in (remembered, metadata.annotations.get(LAST_GOOD, "")):
        with suppress(*UNREADABLE):
            spec = msgspec.json.decode(text, type=_Spec)
            quota = parse_quota(*_team(resource, metadata, spec.namespaces), spec.min, spec.max)
            named = quota.namespaces and all(map(is_name, quota.namespaces))
            # One that limited no GPU would leave the team with no limit.
            if spec.version == RECORD_VERSION and named and quota.resources:
                return quota, msgspec.json.encode(spec).decode()
    return None


def _team(resource: Resource, metadata: Metadata, listed: list[str]) -> tuple[str, list[str]]:
    """Its name and its namespaces."""
    if resource == _COMPOSITE:
        return metadata.key, listed
    return metadata.namespace, [metadata.namespace]


def _outcome(reading: Reading) -> str:
    if not (reading.quota.namespaces and reading.quota.resources):
        return "it limits nothing"
    if not reading.held:
        return _THE_REST
    held = " and ".join(map(str, reading.held))
    return f"until it is corrected the team's max of {held} is 0, so new pods that need them wait"
