"""What would become of a workload's pods, beside those that it has already."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from gpuslice.domain.node_rules import Toleration
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api, Json
from gpuslice.kube.dra import KINDS
from gpuslice.kube.fit.totals import requests_of
from gpuslice.kube.gangs import named_membership
from gpuslice.reports.base import counted, listed
from gpuslice.reports.explain.admission import AdmissionChain, MalformedError
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import (
    Explanation,
    Verdict,
    caveats,
    held_back,
    outcome,
    refused,
)
from gpuslice.reports.explain.groups import Group, try_gangs
from gpuslice.reports.explain.holdups import cause_first, note_holdups, of_its_pod
from gpuslice.reports.explain.manifests import Manifest, WorkloadObject
from gpuslice.reports.explain.newcomer import Newcomer, Placed
from gpuslice.reports.explain.obstacles import with_reasons
from gpuslice.reports.explain.operators import notes_on, role_of
from gpuslice.reports.explain.other_schedulers import waits_for_another
from gpuslice.reports.explain.pods import ExplainedPod, belongs_to
from gpuslice.reports.explain.queues import Queues
from gpuslice.reports.explain.rollout import ALL_AT_ONCE, Pace, Rollout, pace_of
from gpuslice.reports.explain.stored import Stored, read_stored
from gpuslice.reports.explain.templates import Template
from gpuslice_extender.webhook.documents import mapping_at

MAX_REPLICAS_PLACED = 1000
# The DaemonSet controller adds these to each pod.
_DAEMON_TOLERATIONS = tuple(
    Toleration(key=f"node.kubernetes.io/{key}", operator="Exists")
    for key in (
        *("not-ready", "unreachable", "unschedulable"),
        *("disk-pressure", "memory-pressure", "pid-pressure"),
    )
)


class WorkloadExplainer:
    """Workloads are tried in order, and each takes its room from the next."""

    def __init__(
        self, api: Api, dry_run: DryRun, manifest: Manifest, namespace: str, *, live: bool
    ) -> None:
        """`live` says that the workloads were read from the cluster, and not from a file."""
        # What got no answer, each with the reason.
        self.skipped: list[str] = []
        # What would let each stalled rollout finish.
        self.ways_out: list[str] = []
        self._api = api
        self._dry_run = dry_run
        self._namespace = namespace
        self._live = live
        self._manifest = manifest
        self._chain = AdmissionChain(api, dry_run.snapshot, manifest, namespace)
        self._queues = Queues(api, manifest, namespace)
        self._namespaces_seen: set[str] = set()
        self._has_read_claims = False

    async def explain(self, *workloads: WorkloadObject) -> list[Explanation]:
        """Gangs come last, since their members may be in several workloads."""
        jobs = (it for it in workloads if it.is_train_job)
        runtimes = {id(self._manifest.runtime_for(job, self._namespace)) for job in jobs}
        makers = (it for it in workloads if id(it) not in runtimes)
        parts = [part for workload in makers for part in await self._explain(workload)]
        gangs = await try_gangs(self._dry_run, [it for it in parts if isinstance(it, Group)])
        return [self._noted(it, gangs[it]) if isinstance(it, Group) else it for it in parts]

    async def _explain(self, workload: WorkloadObject) -> list[Explanation | Group]:
        namespace, written = workload.namespace or self._namespace, workload.document
        if namespace not in self._namespaces_seen:
            self._namespaces_seen.add(namespace)
            limits = await self._chain.limits(namespace, self._dry_run.pods.values())
            self._dry_run.enforce(namespace, limits)
        try:
            workload = await self._chain.as_made(workload, namespace)
        except RequestError as error:
            return [refused(workload.title, f"would be refused: {error}")]
        except MalformedError as error:
            self.skipped.append(str(error))
            return []
        stored = await read_stored(self._api, workload, namespace, live=self._live)
        if stored.ended:
            summary = f"has ended ({stored.ended}), and makes no more pods unless created again"
            return [Explanation(subject=workload.title, verdict=Verdict.BOUND, summary=summary)]
        pods = self._dry_run.pods.values() if self._live else ()
        for pod in (it for it in pods if it.metadata.namespace == namespace):
            if belongs_to(pod, workload.kind, workload.name) and (
                elsewhere := await waits_for_another(self._api, workload.title, pod)
            ):
                return [elsewhere]
        parts = [await self._group(workload, it, namespace, stored) for it in workload.templates]
        groups = [part for part in parts if isinstance(part, Group)]
        spare = self._share_out(self._own_pods(workload, namespace), groups, stored)
        # Where a part makes no new pods, there is no telling which old ones would go.
        if groups and len(groups) == len(parts):
            groups[0].old = spare
        is_admitted = any(group.bound for group in groups)
        unadmitted = await self._queues.objection(written, workload.templates, namespace)
        for group in groups:
            group.unadmitted = "" if is_admitted else unadmitted
            group.new.siblings = {pod.metadata.uid for it in groups for pod in it.current}
            group.stored = next((pod for it in groups for pod in it.current), None)
        return [
            await self._answer(workload, part)
            if isinstance(part, Group) and not part.waits_as_gang
            else part
            for part in filter(None, parts)
        ]

    async def _group(
        self, workload: WorkloadObject, template: Template, namespace: str, stored: Stored
    ) -> Group | Explanation | None:
        title = workload.title_of(template)
        batches = partial(workload.batches, template)
        first = next(batches())
        try:
            admitted = await self._chain.admit(title, template, namespace, first, workload.owners)
            if admitted.left_to:
                self.skipped.append(f"{title} is left to {admitted.left_to}")
                return None
            new = Newcomer(title, admitted.pod)
        except RequestError as error:
            verb = "has its new pods" if self._live else "would be"
            return refused(title, f"{verb} refused: {error}")
        except MalformedError as error:
            if workload.is_built_in:
                raise
            self.skipped.append(str(error))  # It may only look like a pod template.
            return None
        if new.pod.spec.resource_claims and not self._has_read_claims:
            self._has_read_claims = True
            self._dry_run.device_claims = await self._chain.device_claims()
        replicas = template.replicas if stored.replicas is None else stored.replicas
        if workload.kind == "DaemonSet":
            new.pod.spec.tolerations = (*(new.pod.spec.tolerations or ()), *_DAEMON_TOLERATIONS)
            replicas = len(self._dry_run.tolerable_nodes(new.pod))
        notes = [
            *template.notes,
            *notes_on(first, workload.pod_group, is_gang=bool(named_membership(new.pod.metadata))),
            *_on_hold(workload.document),
        ]
        return Group(new, replicas, admitted.warnings, notes, batches)

    def _own_pods(self, workload: WorkloadObject, namespace: str) -> list[ExplainedPod]:
        """Bound ones first, and then the oldest. Terminating ones are taken off the cluster."""
        pods = [
            pod
            for pod in self._dry_run.pods.values()
            if pod.metadata.namespace == namespace and belongs_to(pod, workload.kind, workload.name)
        ]
        self._dry_run.remove(*(pod for pod in pods if pod.metadata.deletion_timestamp))
        self._dry_run.release(pod.metadata.uid for pod in pods)
        return sorted(
            (pod for pod in pods if not pod.metadata.deletion_timestamp),
            key=lambda pod: (not pod.spec.node_name, pod.metadata.creation_timestamp or ""),
        )

    def _share_out(
        self, pods: list[ExplainedPod], groups: list[Group], stored: Stored
    ) -> list[ExplainedPod]:
        """Give each group the pods that would stay as they are, and return the rest."""
        for group in groups if pods else ():
            if stored.replica_set is not None:
                staying = [it for it in pods if belongs_to(it, "ReplicaSet", stored.replica_set)]
            else:
                staying = pods if self._live else self._alike(pods, group.new.pod)
            if groups[1:]:
                role = role_of(group.new.pod.metadata.labels)
                staying = [it for it in staying if role_of(it.metadata.labels) in ("", role)]
            group.current = staying[: group.replicas]
            kept = {pod.metadata.uid for pod in group.current}
            pods = [pod for pod in pods if pod.metadata.uid not in kept]
        return pods

    def _alike(self, pods: list[ExplainedPod], new: ExplainedPod) -> list[ExplainedPod]:
        """Even if one of these is made again, the new pod can take its place."""
        needs, nodes = requests_of(new), {"", *self._dry_run.tolerable_nodes(new)}
        return [pod for pod in pods if requests_of(pod) == needs and pod.spec.node_name in nodes]

    async def _answer(self, workload: WorkloadObject, group: Group) -> Explanation:
        if group.old:
            group.notes.append(f"It gives up {counted(len(group.old), 'pod')} that it has now.")
        rolls = workload.kind == "Deployment" and len(group.bound) < group.replicas
        if not rolls:
            self._dry_run.remove(*group.old)
            group.old = []
        if group.bound and len(group.bound) == group.replicas:
            told = self._all_bound(group)
        elif workload.kind == "DaemonSet":
            told = await self._on_each_node(group)
        elif group.replicas:
            pace = pace_of(workload.document, group.replicas) if rolls else ALL_AT_ONCE
            told = await self._roll_out(group, pace)
        else:
            group.replicas = 1
            with self._dry_run.what_if():
                told = await self._roll_out(group, ALL_AT_ONCE)
            told = replace(told, summary=f"makes no pod for now; one {told.summary}")
        return self._noted(group, told)

    def _noted(self, group: Group, told: Explanation) -> Explanation:
        advice = [*told.advice, *group.notes, *self._unread()]
        if group.unadmitted and told.verdict is not Verdict.REFUSED:
            summary = f"is never admitted by Kueue; otherwise it {told.summary}"
            told = replace(
                told, verdict=Verdict.DOES_NOT_FIT, summary=summary, placements=[], evicts=[]
            )
            advice.insert(0, group.unadmitted)
        return replace(told, warnings=group.warnings, advice=advice)

    def _all_bound(self, group: Group) -> Explanation:
        bound = group.bound
        told = self._outcome(group, bound, len(bound))
        where = listed(list(dict.fromkeys(each.node for each in bound)), 5)
        which = f"all {len(bound):,} pods" if bound[1:] else "its pod"
        if self._live:
            return replace(told, verdict=Verdict.BOUND, summary=f"has {which} bound, on {where}")
        return replace(told, summary=f"already has {which} bound, on {where}")

    async def _roll_out(self, group: Group, pace: Pace) -> Explanation:
        bound, title = group.bound, group.new.title
        waiting = group.current[len(bound) :]
        try:
            queue = [Newcomer(title, pod, exists=True) for pod in waiting[:1]] * len(waiting)
        except RequestError as error:
            return refused(title, f"has pods that can run nowhere: {error}")
        first = Newcomer(title, waiting[0], exists=True) if waiting else group.new
        if waiting:  # Its ties hold for it alone, and not for its copies.
            await note_holdups(self._dry_run, first)
        queue += [group.new] * min(group.replicas - len(group.current), MAX_REPLICAS_PLACED)
        rollout = Rollout(self._dry_run, queue[:MAX_REPLICAS_PLACED], group.old)
        await rollout.run(pace)
        placed = [*bound, *rollout.placed]
        told = self._outcome(group, placed, len(bound) + len(rollout.queue))
        starts = told.verdict is Verdict.FITS and not first.holdup
        told.advice += held_back(first.pod, should_start=starts) if waiting else caveats(first.pod)
        holdup = of_its_pod(first.pod, first.holdup)
        if not rollout.blocked:
            return cause_first(holdup, told)
        if rollout.old:
            told.summary = (
                f"stalls in its rollout, with {len(placed):,} of {group.replicas:,} new pods"
            )
            if way_out := await rollout.way_out():
                self.ways_out.append(way_out)
                told.advice.insert(0, way_out)
        blocked, nodes = rollout.blocked, list(self._dry_run.snapshot.nodes)
        blocked.holdup, blocked.ties = first.holdup, first.ties if blocked.exists else ()
        return cause_first(holdup, with_reasons(told, self._dry_run, blocked, nodes))

    async def _on_each_node(self, group: Group) -> Explanation:
        dry_run, new, placed, full = self._dry_run, group.new, group.bound, []
        dry_run.remove(*group.current[len(placed) :])
        unserved = set(dry_run.tolerable_nodes(new.pod)) - {each.node for each in placed}
        for node in sorted(unserved)[:MAX_REPLICAS_PLACED]:
            if one := await dry_run.place(new, [node]):
                placed.append(one)
            else:
                full.append(node)
        told = self._outcome(group, placed, len(placed) + len(full))
        if told.verdict is Verdict.FITS:
            return told
        return with_reasons(told, dry_run, new, full or list(dry_run.snapshot.nodes))

    def _outcome(self, group: Group, placed: list[Placed], tried: int) -> Explanation:
        return outcome(self._dry_run.snapshot, group.new, placed, group.replicas, tried)

    def _unread_claims(self) -> set[str]:
        return self._dry_run.snapshot.forbidden & KINDS if self._has_read_claims else set()

    def _unread(self) -> Iterator[str]:
        if forbidden := sorted(self._chain.forbidden | self._unread_claims()):
            yield f"This answer ignores {listed(forbidden, 3)}, which you may not list."


def _on_hold(document: Json) -> Iterator[str]:
    spec = mapping_at(document, "spec")
    if spec.get("suspend") or spec.get("paused") or mapping_at(spec, "runPolicy").get("suspend"):
        yield "It is suspended or paused, so this holds only once it is resumed."
