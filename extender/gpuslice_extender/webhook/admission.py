"""Answer an AdmissionReview."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec

from gpuslice.domain import names
from gpuslice.domain.request import RequestError
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, Json, KubeError
from gpuslice.kube.autoscalers import is_stand_in
from gpuslice.kube.dra import find_claim_spec, served_prefix
from gpuslice.kube.gangs import named_membership
from gpuslice.kube.informer import list_all
from gpuslice.kube.limit_ranges import LimitRange
from gpuslice.kube.objects import Fields, KubeObject, Node
from gpuslice.kube.resource_quotas import Quota, scope_of
from gpuslice.kube.resources import LIMIT_RANGES, NAMESPACES, NODES, RESOURCE_QUOTAS
from gpuslice.kube.salvage import decode_object
from gpuslice.runtime.http import BadRequestError, decode_json
from gpuslice_extender.webhook import disruption, hiding, kueue, ray, trainer
from gpuslice_extender.webhook.documents import mapping_at, slice_in, value_at
from gpuslice_extender.webhook.gang_members import as_made_by
from gpuslice_extender.webhook.gpu_nodes import GpuNodes
from gpuslice_extender.webhook.kai import fractions
from gpuslice_extender.webhook.kai.owners import Owner, owner_from, owners_to_come
from gpuslice_extender.webhook.kai.reader import Reader
from gpuslice_extender.webhook.kai.translation import (
    Translated,
    is_taken_over,
    speaks_kai,
    translate,
)
from gpuslice_extender.webhook.mutation import (
    MAX_WARNINGS,
    Mutation,
    Rules,
    mutate,
    own_choice_to_convert,
)
from gpuslice_extender.webhook.new_pod import NewPod, Patch
from gpuslice_extender.webhook.partitions import PartitionRouting
from gpuslice_extender.webhook.peers import KAI, Peers, peer_of
from gpuslice_extender.webhook.quota import check_growth, check_quota
from gpuslice_extender.webhook.reapply import restore, restore_visibility
from gpuslice_extender.webhook.spellings import GPU_RESOURCES
from gpuslice_extender.webhook.teams import ListedTeams, Teams, unheeded_labels
from gpuslice_extender.webhook.workloads import MAX_TEMPLATES, left_on_the_workload, templates_in

# The API server takes no object over 3 MiB, and an update carries two.
MAX_BODY_BYTES = 8 << 20
# The API server waits 3 s for us to hide cards, and then admits the pod as it is.
_READ_SECONDS = 1
_MAX_CLAIMS_READ = 16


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


class Admission:
    def __init__(
        self,
        api: Api,
        rules: Rules,
        gpu_nodes: Callable[[], GpuNodes],
        teams: Teams | None = None,
        declared: Sequence[Json] = (),
    ) -> None:
        """`teams` and `declared` are for a caller that knows of objects to come."""
        self._namespaces = {
            str(value_at(it, "metadata", "name")): owner_from(it).labels
            for it in declared
            if it.get("kind") == "Namespace"
        }
        self._teams = teams or ListedTeams(api)
        self._kai = Reader(api, self._teams, declared)
        self._peers = Peers(api)
        self._partitions = PartitionRouting(api, self._teams, gpu_nodes, rules.scheduler_name)
        self._api = api
        self._rules = rules
        self._gpu_nodes = gpu_nodes

    async def review(self, review: Review, *, only_hide: bool = False) -> dict[str, Any]:
        answer = self._hide if only_hide else self._answer
        response = {"uid": review.request.uid} | await self._verdict(review.request, answer)
        return {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }

    async def _verdict(
        self, request: _Request, answer: Callable[[_Request], Awaitable[Mutation]]
    ) -> dict[str, Any]:
        if not is_name(request.namespace):
            raise BadRequestError("bad request body: its namespace is not a name")
        try:
            mutation = await answer(request)
        except RequestError as error:
            return {"allowed": False, "status": {"code": 400, "message": str(error)}}
        except KubeError as error:
            message = (
                "cannot read the namespace, or the quotas, owners, queue or runtime; "
                f"try again: {error}"
            )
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
            return await self._workload(request)
        pod = decode_json(request.object, NewPod)
        if request.operation == "CREATE":
            return await self.mutation(pod, request.namespace)
        stored = decode_json(request.old_object, NewPod)
        return Mutation(patch=restore(pod, stored, self._rules.scheduler_name))

    async def _hide(self, request: _Request) -> Mutation:
        """For every pod of the cluster, so it does nothing else, and no failed read refuses one.

        The API server has left out the exempt namespaces.
        """
        pod = decode_json(request.object, NewPod)
        if pod.spec.scheduler_name in self._rules.leave_schedulers:
            return Mutation()
        # KAI gives its containers their cards by the variable, but places no pod that has a node.
        if is_taken_over(pod) and not (request.operation == "CREATE" and pod.spec.node_name):
            with suppress(KubeError):
                if await self._peers.sign_of(KAI):
                    return Mutation()
        if request.operation == "CREATE":
            hiding.refuse_picked_cards(pod, pod.metadata.annotations.items())
            claims, _ = await asyncio.gather(
                self._card_claims(pod, request.namespace), self._drop_unoffered(pod)
            )
            cardless = hiding.cardless(pod, pod.containers(), claims)
            patch = hiding.show_own_cards(pod.containers())
        else:
            stored = decode_json(request.old_object, NewPod)
            edited = pod.metadata.annotations.items() - stored.metadata.annotations.items()
            hiding.refuse_picked_cards(pod, sorted(edited))
            known = {container.name for _, container in stored.debug_containers()}
            added = (each for each in pod.debug_containers() if each[1].name not in known)
            cardless, patch = hiding.cardless(pod, added), restore_visibility(pod, stored)
        warnings = list(islice(hiding.overruled(cardless), MAX_WARNINGS))
        return Mutation(patch=patch + hiding.hide_cards(cardless), warnings=warnings)

    async def mutation(
        self, pod: NewPod, namespace: str, owners: Sequence[Owner] | None = None
    ) -> Mutation:
        """Raises RequestError to refuse the pod. `owners` is for one that is only a template."""
        if pod.spec.scheduler_name in self._rules.leave_schedulers or is_stand_in(pod):
            return Mutation()
        peer = peer_of(pod, self._rules.scheduler_name)
        if peer and (sign := await self._peers.sign_of(peer)):
            key = None if is_taken_over(pod) else fractions.amount_key(pod.metadata.annotations)
            told = f"annotation {key} is not read, as {sign}; for a slice, name the scheduler "
            return Mutation(warnings=[told + self._rules.scheduler_name] if key else [], left=sign)
        ours = Translated(pod)
        if speaks_kai(pod, self._rules.scheduler_name):
            near = await self._kai.surroundings(pod, namespace, owners)
            ours = translate(pod, near, self._rules.scheduler_name)
        mutation = await self._mutation(ours.pod, namespace)
        mutation = await self._partitions.under_quota(ours.pod, namespace, mutation)
        # A team is charged only for GPUs.
        labels = (
            ours.pod.metadata.labels if hiding.has_a_card(pod) or mutation.demand.containers else {}
        )
        unheeded = await unheeded_labels(self._teams, namespace, labels, pod.metadata.labels)
        warnings = list(dict.fromkeys([*unheeded, *ours.warnings, *mutation.warnings]))
        return replace(
            mutation, patch=ours.patch + mutation.patch, warnings=warnings[:MAX_WARNINGS]
        )

    async def _mutation(self, pod: NewPod, namespace: str) -> Mutation:
        exempt = await self._is_exempt(pod, namespace)
        claims = None if exempt else await self._card_claims(pod, namespace)
        by_annotation = fractions.amount_key(pod.metadata.annotations)
        if GPU_RESOURCES.isdisjoint(pod.resource_names()) and not by_annotation:
            labels = await self._namespace_labels(pod, namespace)
            return mutate(pod, self._rules, self._gpu_nodes(), (), labels, claims)
        # These reads go to the API server, since a cache would let pods past a new quota.
        ranges, labels = await asyncio.gather(
            list_all(self._api, LIMIT_RANGES, LimitRange, namespace),
            self._namespace_labels(pod, namespace),
        )
        mutation = mutate(pod, self._rules, self._gpu_nodes(), ranges, labels, claims)
        if mutation.demand.containers:
            quotas = await list_all(self._api, RESOURCE_QUOTAS, Quota, namespace)
            limits = (key for quota in quotas for key in quota.spec.hard)
            check_quota(mutation.demand, limits)
            if grown := self._gpu_nodes().grown.get(namespace):
                check_growth(mutation.demand, scope_of(pod, namespace), quotas, grown)
            if why := await kueue.queue_objection(
                self._api, pod.metadata, namespace, mutation.demand
            ):
                raise RequestError(why)
        return mutation

    async def _workload(self, request: _Request) -> Mutation:
        """Only a new one is ever refused, so that a stored one can be edited and deleted."""
        workload, is_new = decode_json(request.object, _Workload), request.operation == "CREATE"
        stored = None if is_new else decode_json(request.old_object, _Workload).spec
        kind, patch, warnings = (request.kind.group, request.kind.kind), Patch(), list[str]()
        if kind == ("ray.io", "RayCluster"):
            patch, warnings = ray.count_for_autoscaler(
                workload.spec, stored, self._rules.leave_schedulers
            )
        elif kind == (trainer.GROUP, "TrainJob"):
            if is_new:
                patch = await self._new_train_job(workload.spec, request.namespace)
            else:
                patch = trainer.keep_count(workload.spec, stored)
        warnings += await self._advice(request, workload)
        return Mutation(patch=patch, warnings=list(dict.fromkeys(warnings))[:MAX_WARNINGS])

    async def _new_train_job(self, spec: object, namespace: str) -> Patch:
        try:
            runtime = await trainer.find_runtime(self._api, spec, namespace)
        except KubeError:
            if slice_in(mapping_at(spec, "trainer", "resourcesPerNode")):
                raise
            return []
        # Trainer itself refuses a job whose runtime is missing.
        return self.count_processes(spec, runtime) if runtime else []

    def count_processes(self, train_job_spec: object, runtime: Json) -> Patch:
        return trainer.count_processes(train_job_spec, runtime, self._rules.leave_schedulers)

    async def _advice(self, request: _Request, workload: _Workload) -> list[str]:
        """Warnings, since what would stop its pods may yet change."""
        templates = list(islice(templates_in(workload.spec), MAX_TEMPLATES))
        warnings = list(left_on_the_workload(workload.metadata, [each.pod for each in templates]))
        owners = owners_to_come(decode_json(request.object, dict)) if templates else []
        for template in templates:
            try:
                pod = as_made_by(workload.metadata, template.pod)
                mutation = await self.mutation(pod, request.namespace, owners)
            except RequestError as error:
                warnings.append(f"its pods will be refused: {error}")
            except KubeError:
                break
            else:
                warnings += mutation.warnings
                is_gang = mutation.demand.containers and named_membership(pod.metadata)
                if is_gang and request.kind.group in disruption.JOB_GROUPS:
                    warnings += disruption.about_a_gang_job(template.group)
        return warnings

    async def _namespace_labels(self, pod: NewPod, namespace: str) -> dict[str, str]:
        """Read only for a pod that they could change."""
        undecided = own_choice_to_convert(pod, self._rules) is None
        if (undecided and names.NVIDIA_GPU in pod.resource_names()) or named_membership(
            pod.metadata
        ):
            return await self._labels_of(namespace)
        return {}

    async def _is_exempt(self, pod: NewPod, namespace: str) -> bool:
        """Read only for a pod that it could change. One that cannot be read is not exempt."""
        labels = {}
        picks = hiding.picking_annotation(pod.metadata.annotations.items())
        if picks or hiding.cardless(pod, pod.containers()):
            with suppress(KubeError):
                labels = await self._labels_of(namespace)
        return hiding.is_exempt(namespace, labels)

    async def _labels_of(self, namespace: str) -> dict[str, str]:
        body = await self._api.find(NAMESPACES, namespace) or b"{}"
        return decode_object(body, KubeObject).metadata.labels | self._namespaces.get(namespace, {})

    async def _drop_unoffered(self, pod: NewPod) -> None:
        """A kubelet ignores a resource that its node lacks, and no scheduler checks this pod."""
        containers = [it for _, it in pod.containers() if hiding.asks_for_a_card(it)]
        if not (containers and is_name(pod.spec.node_name)):
            return
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                body = await self._api.get(NODES, pod.spec.node_name)
            offered = decode_object(body, Node).status.allocatable
            for own in (container.resources for container in containers):
                own.requests = {name: it for name, it in own.requests.items() if name in offered}
                own.limits = {name: it for name, it in own.limits.items() if name in offered}

    async def _card_claims(self, pod: NewPod, namespace: str) -> set[str]:
        claims, found = (pod.spec.resource_claims or [])[:_MAX_CLAIMS_READ], set()
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                if claims and (prefix := await served_prefix(self._api)):
                    for claim in claims:
                        spec = await find_claim_spec(self._api, prefix, claim, namespace)
                        if hiding.claims_a_card(spec):
                            found.add(claim.name)
        return found
