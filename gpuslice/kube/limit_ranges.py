"""The fields that we read of a LimitRange."""

import msgspec

from gpuslice.domain.quantity import Quantity
from gpuslice.kube.objects import Fields, KubeObject

# On a pod: which of its amounts the API server filled in.
DEFAULTS_ANNOTATION = "kubernetes.io/limit-ranger"


class LimitRangeItem(Fields):
    type: str = ""
    default: dict[str, Quantity] = {}
    default_request: dict[str, Quantity] = {}
    min: dict[str, Quantity] = {}
    max: dict[str, Quantity] = {}


class _Spec(Fields):
    limits: list[LimitRangeItem] | None = None


class LimitRange(KubeObject):
    spec: _Spec = msgspec.field(default_factory=_Spec)

    @property
    def for_containers(self) -> list[LimitRangeItem]:
        return [each for each in self.spec.limits or () if each.type == "Container"]
