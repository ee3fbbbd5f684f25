"""Answer an AdmissionReview."""

import asyncio
import base64
from collections.abc import Callable
from http import HTTPStatus
from itertools import islice
from typing import Any

import msgspec

from gpuslice.domain import names
from gpuslice.domain.quantity import Quantity
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api, ApiError, KubeError
from gpuslice.kube.informer import list_all
from gpuslice.kube.limit_ranges import LimitRange
from gpuslice.kube.objects import Fields, KubeObject
from gpuslice.kube.resources import LIMIT_RANGES, NAMESPACES, RESOURCE_QUOTAS, is_name
from gpuslice.runtime.http import BadRequestError, decode_json
from gpuslice_extender.webhook.gpu_nodes import GpuNodes
from gpuslice_extender.webhook.mutation import (
    MAX_WARNINGS,
    Mutation,
    Rules,
    choice_by_label,
    mutate,
    own_choice_to_convert,
)
from gpuslice_extender.webhook.new_pod import NewPod
from gpuslice_extender.webhook.quota import check_quota
from gpuslice_extender.webhook.ray import miscounts_in_template
from gpuslice_extender.webhook.reapply import restore
from gpuslice_extender.webhook.spellings import GPU_RESOURCES
from gpuslice_extender.webhook.workloads import MAX_TEMPLATES, left_on_the_workload, templates_in

# The API server takes no object over 3 MiB, and an update carries two.
MAX_BODY_BYTES = 8 << 20


class _Kind(Fields):
    group: str = ""
    kind: str = "Pod"


class _Request(Fields):
    uid: str
    kind: _Kind = msgspec.field(default_factory=_Kind)
    operation: str = "CREATE"
    namespace: str = "default"
    object: msgspec.Raw = msgspec.Raw(b"null")
    old_object: msgspec.Raw = msgspec.Raw(b"null")


class Review(Fields):
    request: _Request


class _Workload(KubeObject):
    spec: Any = None


class _QuotaSpec(Fields):
    hard: dict[str, Quantity] = {}


class _Quota(KubeObject):
    spec: _QuotaSpec = msgspec.field(default_factory=_QuotaSpec)


class Admission:
    def __init__(self, api: Api, rules: Rules, gpu_nodes: Callable[[], GpuNodes]) -> None:
        self._api = api
        self._rules = rules
        self._gpu_nodes = gpu_nodes

    async def review(self, review: Review) -> dict[str, Any]:
        response = {"uid": review.request.uid} | await self._verdict(review.request)
        return {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }

    async def _verdict(self, request: _Request) -> dict[str, Any]:
        if not is_name(request.namespace):
            raise BadRequestError("bad request body: its namespace is not a name")
        try:
            mutation = await self._answer(request)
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

    async def _answer(self, request: _Request) -> Mutation:
        if request.operation not in ("CREATE", "UPDATE"):
            return Mutation()
        if request.kind.kind != "Pod":
            return Mutation(warnings=await self._advice(request))
        pod = decode_json(request.object, NewPod)
        if request.operation == "CREATE":
            return await self.mutation(pod, request.namespace)
        stored = decode_json(request.old_object, NewPod)
        return Mutation(patch=restore(pod, stored, self._rules.scheduler_name))

    async def mutation(self, pod: NewPod, namespace: str) -> Mutation:
        """Raises RequestError to refuse the pod."""
        if pod.spec.scheduler_name in self._rules.leave_schedulers:
            return Mutation()
        resources = pod.resource_names()
        if GPU_RESOURCES.isdisjoint(resources):
            return mutate(pod, self._rules, self._gpu_nodes())
        # These reads go to the API server, since a cache would let pods past a new quota.
        ranges, choice = await asyncio.gather(
            self._limit_ranges(namespace), self._choice_to_convert(pod, resources, namespace)
        )
        mutation = mutate(pod, self._rules, self._gpu_nodes(), ranges, choice)
        if mutation.demand.containers:
            quotas = await list_all(self._api, RESOURCE_QUOTAS, _Quota, namespace)
            limits = (key for quota in quotas for key in quota.spec.hard)
            check_quota(mutation.demand, limits, converted=mutation.converted)
        return mutation

    async def _advice(self, request: _Request) -> list[str]:
        """A workload is never refused: what would stop its pods may yet change."""
        workload = decode_json(request.object, _Workload)
        templates = list(islice(templates_in(workload.spec), MAX_TEMPLATES))
        warnings = list(left_on_the_workload(workload.metadata, [each.pod for each in templates]))
        for template in templates:
            try:
                mutation = await self.mutation(template.pod, request.namespace)
            except RequestError as error:
                warnings.append(f"its pods will be refused: {error}")
            except KubeError:
                break
            else:
                warnings += mutation.warnings
                if request.kind.group == "ray.io" and mutation.demand.containers:
                    parameters = template.group.get("rayStartParams")
                    warnings += miscounts_in_template(template.pod, parameters)
        return list(dict.fromkeys(warnings))[:MAX_WARNINGS]

    async def _limit_ranges(self, namespace: str) -> list[LimitRange]:
        try:
            return await list_all(self._api, LIMIT_RANGES, LimitRange, namespace)
        except ApiError as error:
            # A role written for 0.1.0 lacks the right. The API server still enforces them.
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return []

    async def _choice_to_convert(
        self, pod: NewPod, resources: set[str], namespace: str
    ) -> bool | None:
        choice = own_choice_to_convert(pod, self._rules)
        if choice is not None or names.NVIDIA_GPU not in resources:
            return choice
        body = await self._api.find(NAMESPACES, namespace) or b"{}"
        return choice_by_label(msgspec.json.decode(body, type=KubeObject).metadata.labels)
