"""A template's pod as the API server would store it: with its defaults, priority and mutation."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jsonpatch
import msgspec

from gpuslice.domain.attachment import common_handler
from gpuslice.domain.errors import UserError
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.domain.request import RequestError
from gpuslice.domain.team_tree import team_of_namespace
from gpuslice.kube.api import Api, ApiError, Json
from gpuslice.kube.elastic_quotas import QUOTA_KINDS, QuotaObject, read_quota
from gpuslice.kube.fit.device_claims import DeviceClaims
from gpuslice.kube.gang_owners import owner_in
from gpuslice.kube.gangs import POD_GROUPS, PodGroupObject
from gpuslice.kube.informer import list_all
from gpuslice.kube.limit_ranges import LimitRange
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.pods import containers_of
from gpuslice.kube.resource_quotas import Quota
from gpuslice.kube.resources import LIMIT_RANGES, PRIORITY_CLASSES, RESOURCE_QUOTAS, Resource
from gpuslice.reports.explain.claims import read_device_claims
from gpuslice.reports.explain.limit_ranges import fill_in, out_of_range
from gpuslice.reports.explain.manifests import Manifest, WorkloadObject, title_of
from gpuslice.reports.explain.operators import Batch
from gpuslice.reports.explain.other_schedulers import other_scheduler
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.quotas import NamespaceLimits, QuotaAccount
from gpuslice.reports.explain.templates import Template
from gpuslice.reports.snapshot import Snapshot
from gpuslice_extender.webhook.admission import Admission
from gpuslice_extender.webhook.gpu_nodes import summarise
from gpuslice_extender.webhook.installed import installed_rules
from gpuslice_extender.webhook.kai.owners import Owner
from gpuslice_extender.webhook.mutation import DEFAULT_SCHEDULER
from gpuslice_extender.webhook.new_pod import NewPod
from gpuslice_extender.webhook.trainer import find_runtime, runtime_of

T = TypeVar("T", bound=KubeObject)


class MalformedError(UserError):
    """An object has a field of the wrong type, or a part that cannot be read."""


class _PriorityClass(KubeObject):
    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


@dataclass(frozen=True)
class Admitted:
    pod: ExplainedPod
    warnings: list[str]
    # To whom the webhook leaves the pod, if that is not us.
    left_to: str = ""


@dataclass(frozen=True)
class _Teams:
    """By the file's quotas too."""

    snapshot: Snapshot

    async def of_namespace(self, namespace: str) -> str | None:
        if "elasticquotas" in self.snapshot.forbidden:
            return None
        quotas = (team.quota for team in self.snapshot.view.teams())
        return team_of_namespace(quotas, namespace)

    async def can_be_named(self) -> bool | None:
        if self.snapshot.forbidden & {"elasticquotas", "queues"}:
            return None
        return any(team.quota.nameable for team in self.snapshot.view.teams())


class AdmissionChain:
    """Objects of the manifest count as if they were applied first."""

    def __init__(self, api: Api, snapshot: Snapshot, manifest: Manifest, namespace: str) -> None:
        # The resources that we may not list.
        self.forbidden: set[str] = set()
        self._api = api
        self._snapshot = snapshot
        self._manifest = manifest
        self._default_namespace = namespace
        self._ranges: dict[str, list[LimitRange]] = {}
        self._classes: list[_PriorityClass] | None = None
        # Only whether a pod has a RuntimeClass matters here, so the handler's name serves.
        handler = common_handler(snapshot.attachments.values())
        inventories = filter(None, (snapshot.state(name).inventory for name in snapshot.devices))
        self._gpu_nodes = summarise(list(inventories), handler)
        self._webhook: Admission | None = None
        self._apply_gangs_and_quotas(snapshot)

    async def limits(self, namespace: str, pods: Collection[ExplainedPod]) -> NamespaceLimits:
        quotas = await self._objects(RESOURCE_QUOTAS, "ResourceQuota", Quota, namespace)
        accounts = [QuotaAccount.of(it, pods) for it in quotas]
        return NamespaceLimits(accounts, await self._ranges_of(namespace))

    async def _ranges_of(self, namespace: str) -> list[LimitRange]:
        if namespace not in self._ranges:
            found = await self._objects(LIMIT_RANGES, "LimitRange", LimitRange, namespace)
            self._ranges[namespace] = found
        return self._ranges[namespace]

    async def device_claims(self) -> DeviceClaims | None:
        def declared(kind: str, shape: type[T]) -> Iterator[T]:
            for each in (self._decoded(it, shape) for it in self._manifest.of_kind(kind)):
                if kind in ("DeviceClass", "ResourceSlice"):
                    each.metadata.namespace = ""
                yield each

        return await read_device_claims(self._api, self._snapshot, declared)

    async def as_made(self, workload: WorkloadObject, namespace: str) -> WorkloadObject:
        """Add what its operator makes. Raises RequestError for one that would be refused."""
        if workload.is_train_job:
            workload = await self._with_runtime(workload, namespace)
        if owner := owner_in(workload.document, namespace):
            self._snapshot.scheduler.owner_changed(*owner)
        if workload.pod_group:
            group = workload.pod_group.document
            group["metadata"]["namespace"] = namespace
            self._apply_pod_group(group)
        return workload

    async def _with_runtime(self, job: WorkloadObject, namespace: str) -> WorkloadObject:
        spec, written = (
            job.document.get("spec"),
            self._manifest.runtime_for(job, self._default_namespace),
        )
        kind, name = (it[:253] for it in runtime_of(spec))
        try:
            runtime = (
                written.document if written else await find_runtime(self._api, spec, namespace)
            )
        except ApiError as error:
            if error.status != 403:
                raise
            raise MalformedError(
                f"{job.title} needs {kind} {name}, which you may not read; add it to the file"
            ) from None
        if runtime is None:
            raise RequestError(f"there is no {kind} {name!r}, in the cluster or in the file")
        (await self._admission()).count_processes(spec, runtime)
        try:
            return job.with_runtime(runtime)
        except UserError as error:
            raise MalformedError(f"{job.title}: {error}") from None

    async def _admission(self) -> Admission:
        if self._webhook is None:
            rules = await installed_rules(self._api)
            for document in self._manifest.of_kind("Namespace"):
                self._decoded(document, KubeObject)  # Refuses one that is malformed.
            self._webhook = Admission(
                self._api,
                rules,
                lambda: self._gpu_nodes,
                _Teams(self._snapshot),
                self._manifest.others,
            )
        return self._webhook

    async def admit(
        self, title: str, template: Template, namespace: str, batch: Batch, owners: Sequence[Owner]
    ) -> Admitted:
        """Raises RequestError for a pod that would be refused. Quotas are left to the caller."""
        ranges, pod = await self._ranges_of(namespace), copy.deepcopy(template.pod)
        pod["spec"] = batch.defaults | pod["spec"]
        try:
            msgspec.convert(pod, ExplainedPod)  # So that the next steps can trust its shape.
            pod["metadata"] |= {"name": "explained", "namespace": namespace}
            for key, marks in (("labels", batch.labels), ("annotations", batch.annotations)):
                pod["metadata"][key] = pod["metadata"].get(key, {}) | marks
            if batch.controller:
                pod["metadata"]["ownerReferences"] = [batch.controller | {"controller": True}]
            fill_in(pod, ranges)
            pod["spec"] |= await self._priority(pod["spec"].get("priorityClassName"))
            new = msgspec.json.decode(msgspec.json.encode(pod), type=NewPod)
            mutation = await (await self._admission()).mutation(new, namespace, owners)
            pod = jsonpatch.apply_patch(pod, mutation.patch)
            fill_in(pod, ranges)  # The API server runs its own plugins again after a webhook.
            admitted = msgspec.convert(pod, ExplainedPod)
        except msgspec.MsgspecError as error:
            raise MalformedError(f"{title} is malformed: {str(error)[:300]}") from None
        _check_quantities(admitted)
        if reason := next(out_of_range(admitted, ranges), None):
            raise RequestError(reason)
        return Admitted(admitted, mutation.warnings, _left_to(admitted, mutation.left))

    def _apply_gangs_and_quotas(self, snapshot: Snapshot) -> None:
        quotas = {(it.resource, it.metadata.key): it for it in snapshot.written}
        for document in self._manifest.others:
            version, kind = document.get("apiVersion"), document["kind"]
            for resource in (
                it for it in QUOTA_KINDS if (it.api_version, QUOTA_KINDS[it]) == (version, kind)
            ):
                quota = read_quota(resource, self._decoded(document, QuotaObject))
                if quota.problem:
                    raise UserError(f"{title_of(document)} is malformed: {quota.problem}")
                quotas[resource, quota.metadata.key] = quota
            self._apply_pod_group(document)
        snapshot.set_quotas(quotas.values())

    def _apply_pod_group(self, document: Json) -> None:
        for api_group, resource in POD_GROUPS.items():
            if (resource.api_version, "PodGroup") == (document.get("apiVersion"), document["kind"]):
                group = self._decoded(document, PodGroupObject)
                self._snapshot.set_pod_group(api_group, group)

    def _decoded(self, document: Json, shape: type[T]) -> T:
        try:
            decoded = msgspec.json.decode(msgspec.json.encode(document), type=shape)
        except msgspec.MsgspecError as error:
            raise UserError(f"{title_of(document)} is malformed: {error}") from None
        decoded.metadata.namespace = decoded.metadata.namespace or self._default_namespace
        return decoded

    async def _priority(self, name: str | None) -> Json:
        if self._classes is None:
            self._classes = await self._objects(PRIORITY_CLASSES, "PriorityClass", _PriorityClass)
        matches = [
            c for c in self._classes if (c.metadata.name == name if name else c.global_default)
        ]
        if name and not matches and PRIORITY_CLASSES.plural not in self.forbidden:
            raise RequestError(f"there is no PriorityClass {name[:253]}")
        if (chosen := min(matches, key=lambda each: each.value, default=None)) is None:
            return {}
        return {
            "priorityClassName": chosen.metadata.name,
            "priority": chosen.value,
            "preemptionPolicy": chosen.preemption_policy,
        }

    async def _objects(
        self, resource: Resource, kind: str, shape: type[T], namespace: str = ""
    ) -> list[T]:
        try:
            found = {
                it.metadata.name: it for it in await list_all(self._api, resource, shape, namespace)
            }
        except ApiError as error:
            if error.status != 403:
                raise
            self.forbidden.add(resource.plural)
            found = {}
        for document in self._manifest.of_kind(kind):
            new = self._decoded(document, shape)
            if namespace in ("", new.metadata.namespace):
                new.metadata.namespace = namespace
                found[new.metadata.name] = new
        return list(found.values())


def _check_quantities(pod: ExplainedPod) -> None:
    for container, _ in containers_of(pod):
        own = container.resources
        for resource, amount in (*own.limits.items(), *own.requests.items()):
            try:
                parse_quantity(amount)
            except QuantityError as error:
                who = f"container {container.name[:63]!r}"
                raise RequestError(f"{who}: {resource[:80]}: {error}") from None


def _left_to(pod: ExplainedPod, sign_of_peer: str) -> str:
    scheduler = other_scheduler(pod)
    if not sign_of_peer:
        return scheduler and f"the scheduler {scheduler}"
    return f"the scheduler {pod.spec.scheduler_name or DEFAULT_SCHEDULER}, as {sign_of_peer}"
