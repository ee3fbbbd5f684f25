"""The ElasticQuotas of scheduler-plugins and nos, and which of them are in force."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from gpuslice.domain.names import LAST_GOOD
from gpuslice.domain.quantity import Quantity
from gpuslice.domain.team_quota import QuotaError, TeamQuota, parse_quota
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api
from gpuslice.kube.objects import Fields, KubeObject, Metadata
from gpuslice.kube.optional import PatientInformer, run_beside_its_crd
from gpuslice.kube.resources import Resource

ELASTIC_QUOTAS = Resource("/apis/scheduling.x-k8s.io/v1alpha1", "elasticquotas")
_COMPOSITE = Resource("/apis/nos.nebuly.com/v1alpha1", "compositeelasticquotas")
QUOTA_KINDS = {
    _COMPOSITE: "CompositeElasticQuota",
    ELASTIC_QUOTAS: "ElasticQuota",
    Resource("/apis/nos.nebuly.com/v1alpha1", "elasticquotas"): "ElasticQuota",
}
RECORD_VERSION = 1


class QuotaObject(KubeObject):
    # Decoded later, so that one malformed quota cannot spoil a whole list.
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    status: msgspec.Raw = msgspec.Raw(b"{}")


class _Spec(Fields):
    # Only in the record of the last good one.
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
    # Its spec, or else the last good one. None if it has had none, or is not in force.
    quota: TeamQuota | None
    # That spec, as it is stored in an annotation.
    record: str
    problem: str = ""
    used: dict[str, Quantity]

    @property
    def kind(self) -> str:
        return QUOTA_KINDS[self.resource]


def read_quota(resource: Resource, stored: QuotaObject, remembered: str = "") -> ElasticQuota:
    """`remembered` is the record of an earlier version, which may not have been stored yet."""
    metadata, problem, used = stored.metadata, "", {}
    with suppress(msgspec.DecodeError):
        used = msgspec.json.decode(stored.status, type=_Status).used
    good, record = None, ""
    for text in (stored.spec, remembered, metadata.annotations.get(LAST_GOOD, "")):
        try:
            spec = msgspec.json.decode(text, type=_Spec)
            good, record = _parse(resource, metadata, spec), msgspec.json.encode(spec).decode()
            break
        except (QuotaError, msgspec.DecodeError, RecursionError) as error:
            problem = problem or str(error)
    if problem:
        problem += "; the last good version stays in force" if good else "; it limits nothing"
    return ElasticQuota(
        resource=resource, metadata=metadata, quota=good, record=record, problem=problem, used=used
    )


def resolve(quotas: Iterable[ElasticQuota]) -> list[ElasticQuota]:
    """A namespace is in one team: a composite quota's, as in nos, or else the oldest quota's."""

    def seniority(each: ElasticQuota) -> tuple[bool, str, str, str]:
        created = each.metadata.creation_timestamp or ""
        return each.resource != _COMPOSITE, created, each.metadata.key, each.resource.prefix

    owners: dict[str, ElasticQuota] = {}
    resolved = []
    for each in sorted(quotas, key=seniority):
        namespaces = each.quota.namespaces if each.quota and each.quota.resources else ()
        if taken := next(filter(owners.__contains__, namespaces), None):
            first = f"{owners[taken].kind} {owners[taken].metadata.key}"
            problem = f"namespace {taken} is already under {first}; this one limits nothing"
            resolved.append(replace(each, quota=None, problem=problem))
        else:
            owners |= dict.fromkeys(namespaces, each)
            resolved.append(each if namespaces else replace(each, quota=None))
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
        del self.objects[resource, key]
        self._on_change()


def _parse(resource: Resource, metadata: Metadata, spec: _Spec) -> TeamQuota:
    if spec.version != RECORD_VERSION:
        raise QuotaError(f"its format version is {spec.version}, not {RECORD_VERSION}")
    if resource != _COMPOSITE:
        return parse_quota(metadata.namespace, [metadata.namespace], spec.min, spec.max)
    if not (spec.namespaces and all(map(is_name, spec.namespaces))):
        raise QuotaError("spec.namespaces must list the names of namespaces")
    return parse_quota(metadata.key, spec.namespaces, spec.min, spec.max)
