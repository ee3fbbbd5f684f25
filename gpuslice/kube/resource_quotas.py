"""The fields that we read of a ResourceQuota, and which pods it covers."""

import math

import msgspec

from gpuslice.domain.inventory import QuotaScope
from gpuslice.domain.quantity import Quantity, QuantityError, parse_quantity
from gpuslice.domain.selectors import Requirement
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.objects import Fields, KubeObject, Pod


class _Scope(Fields):
    scope_name: str = ""
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class _ScopeSelector(Fields):
    match_expressions: list[_Scope] = []


class _Spec(Fields):
    hard: dict[str, Quantity] = {}
    scopes: list[str] = []
    scope_selector: _ScopeSelector = msgspec.field(default_factory=_ScopeSelector)


class _Status(Fields):
    used: dict[str, Quantity] = {}


class Quota(KubeObject):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    def covers(self, pod: Pod) -> bool:
        return self.covers_scope(scope_of(pod))

    def covers_scope(self, pod: QuotaScope) -> bool:
        scopes = [*map(_Scope, self.spec.scopes), *self.spec.scope_selector.match_expressions]
        return pod.namespace == self.metadata.namespace and all(
            _in_scope(pod, scope) for scope in scopes
        )


def scope_of(pod: Pod, namespace: str = "") -> QuotaScope:
    """A pod that is being admitted may not name its `namespace`."""
    return QuotaScope(
        namespace or pod.metadata.namespace,
        pod.spec.priority_class_name,
        terminating=pod.spec.active_deadline_seconds is not None,
        best_effort=not {"cpu", "memory"} & requests_of(pod).keys(),
    )


def thousandths(quantity: Quantity) -> int:
    try:
        return math.ceil(parse_quantity(quantity) * 1000)
    except QuantityError:
        return 1 << 80  # The API server accepts larger exponents than we do.


def _in_scope(pod: QuotaScope, scope: _Scope) -> bool:
    match scope.scope_name:
        case "Terminating" | "NotTerminating":
            return pod.terminating == (scope.scope_name == "Terminating")
        case "BestEffort" | "NotBestEffort":
            return pod.best_effort == (scope.scope_name == "BestEffort")
        case "PriorityClass":
            own = {"class": pod.priority_class} if pod.priority_class else {}
            return Requirement("class", scope.operator, scope.values).matches(own)
    return False
