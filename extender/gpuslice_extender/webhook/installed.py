"""The rules of the webhook that a cluster runs, for tools that predict its answers."""

from contextlib import suppress

import msgspec

from gpuslice.domain.tokens import Tariff
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.objects import Fields, KubeObject
from gpuslice.kube.resources import MUTATING_WEBHOOKS
from gpuslice.kube.salvage import decode_object
from gpuslice.scheduling.patience import Patience
from gpuslice_extender.webhook.mutation import Rules

# The chart writes it beside the flags, since a tool may not be allowed to read our Deployment.
_RULES_ANNOTATION = "gpuslice.io/rules"


class _Stated(Fields):
    version: int
    convert_nvidia_gpu: bool
    leave_schedulers: frozenset[str]
    token_resource: str
    token_weight: int
    autoscaler: bool = False
    min_runtime: int = 0
    rebalance_after: float = Patience.rebalance_after
    spare_work_for: float = Patience.spare_work_for


async def installed_rules(api: Api) -> Rules:
    """The defaults, where the cluster does not say."""
    if (stated := await _stated(api)) is None:
        return Rules()
    return Rules(
        convert_nvidia_gpu=stated.convert_nvidia_gpu,
        leave_schedulers=stated.leave_schedulers,
        tariff=Tariff(resource=stated.token_resource, weight=stated.token_weight),
        autoscaler=stated.autoscaler,
    )


async def installed_patience(api: Api) -> Patience:
    """Those of the extender's flags that decide who may be evicted."""
    if (stated := await _stated(api)) is None:
        return Patience()
    return Patience(
        min_runtime=stated.min_runtime,
        rebalance_after=stated.rebalance_after,
        spare_work_for=stated.spare_work_for,
    )


async def _stated(api: Api) -> _Stated | None:
    with suppress(ApiError, KeyError, msgspec.DecodeError, RecursionError):
        body = await api.get(MUTATING_WEBHOOKS, "gpuslice")
        annotations = decode_object(body, KubeObject).metadata.annotations
        return msgspec.json.decode(annotations[_RULES_ANNOTATION], type=_Stated)
    return None
