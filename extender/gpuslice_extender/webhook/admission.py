"""Answer an AdmissionReview."""

import base64
from collections.abc import Callable
from typing import Any

import msgspec

from gpuslice.domain import names
from gpuslice.domain.quantity import Quantity
from gpuslice.domain.request import RequestError
from gpuslice.domain.tokens import Tariff
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.informer import list_all
from gpuslice.kube.objects import Fields, KubeObject
from gpuslice.kube.resources import NAMESPACES, RESOURCE_QUOTAS, is_name
from gpuslice.runtime.http import BadRequestError, decode_json
from gpuslice_extender.webhook.mutation import (
    Mutation,
    NewPod,
    asks_for_nvidia_gpu,
    check_tokens,
    mutate,
    own_choice_to_convert,
)
from gpuslice_extender.webhook.quota import check_quota

# The API server takes no object over 3 MiB.
MAX_BODY_BYTES = 8 << 20


class _Kind(Fields):
    kind: str = "Pod"


class _Request(Fields):
    uid: str
    kind: _Kind = msgspec.field(default_factory=_Kind)
    operation: str = "CREATE"
    namespace: str = "default"
    object: msgspec.Raw = msgspec.Raw(b"null")


class Review(Fields):
    request: _Request


class _QuotaSpec(Fields):
    hard: dict[str, Quantity] = {}


class _Quota(KubeObject):
    spec: _QuotaSpec = msgspec.field(default_factory=_QuotaSpec)


class Admission:
    def __init__(
        self,
        api: Api,
        scheduler_name: str,
        tariff: Tariff | None = None,
        runtime_class: Callable[[], str] = lambda: "",
    ) -> None:
        self._runtime_class = runtime_class
        self._tariff = tariff or Tariff()
        self._api = api
        self._scheduler_name = scheduler_name

    async def review(self, review: Review) -> dict[str, Any]:
        response = {"uid": review.request.uid} | await self._verdict(review.request)
        return {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }

    async def _verdict(self, request: _Request) -> dict[str, Any]:
        if (request.operation, request.kind.kind) != ("CREATE", "Pod"):
            return {"allowed": True}
        if not is_name(request.namespace):
            raise BadRequestError("bad request body: its namespace is not a name")
        try:
            mutation = await self.mutation(decode_json(request.object, NewPod), request.namespace)
        except RequestError as error:
            return {"allowed": False, "status": {"code": 400, "message": str(error)}}
        except KubeError as error:
            message = f"cannot read the pod's namespace or its quotas; try again: {error}"
            return {"allowed": False, "status": {"code": 503, "message": message}}
        verdict: dict[str, Any] = {"allowed": True, "warnings": mutation.warnings}
        if mutation.patch:
            patch = base64.b64encode(msgspec.json.encode(mutation.patch)).decode()
            verdict |= {"patchType": "JSONPatch", "patch": patch}
        return verdict

    async def mutation(self, pod: NewPod, namespace: str) -> Mutation:
        """Raises RequestError to refuse the pod."""
        # Both reads go to the API server, since a cache would let pods past a new quota.
        convert = asks_for_nvidia_gpu(pod) and await self._opted_in(pod, namespace)
        mutation = mutate(
            pod, self._scheduler_name, self._runtime_class(), convert_nvidia_gpu=convert
        )
        check_tokens(pod, mutation.demand, self._tariff)
        if mutation.demand.containers:
            quotas = await list_all(self._api, RESOURCE_QUOTAS, _Quota, namespace)
            limits = (key for quota in quotas for key in quota.spec.hard)
            check_quota(mutation.demand, limits, converted=mutation.converted)
        return mutation

    async def _opted_in(self, pod: NewPod, namespace: str) -> bool:
        choice = own_choice_to_convert(pod, self._scheduler_name)
        if choice is not None:
            return choice
        body = await self._api.find(NAMESPACES, namespace) or b"{}"
        labels = msgspec.json.decode(body, type=KubeObject).metadata.labels
        return labels.get(names.CONVERT_NVIDIA_GPU) == "true"
