"""A scheduler in a cluster where nothing fails, run for a while at a time."""

from collections import Counter
from fractions import Fraction

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.kept_room import decode_kept, encode_kept
from gpuslice.domain.measured_use import UseRecord
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.quantity import GI
from gpuslice.domain.quota_entries import parse_quota
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.team_quota import CARDS
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.full_pod import FullPod
from gpuslice.scheduling.actions import (
    Announce,
    Bind,
    Dismiss,
    Evict,
    MakeRoom,
    MarkReplacement,
    RefuseMove,
    StopExcess,
    Wake,
    WarnIdle,
)
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Budgets, Facts, Stale
from gpuslice.scheduling.pods import replica_of
from gpuslice.scheduling.scheduler import Scheduler
from tests.build import decode
from tests.stack import cards, pod_manifest


def quota(team, least=None, most=None, min_runtime=None, weight=None, **fields):
    """Amounts are percentages of a card, or a map of resources."""
    fields["weight"] = None if weight is None else {CARDS: Fraction(100 * weight)}
    least, most = ({names.GPU: it} if type(it) is int else it or {} for it in (least, most))
    return replace(parse_quota(team, [team], least, most), min_runtime=min_runtime, **fields)


def branch(team, least=None, most=None, **fields):
    """A team that has no namespace."""
    return quota(team, least, most, namespaces=(), **fields)


class Play:
    def __init__(self, patience=None, **sizes_by_node):
        self.scheduler, self.now = Scheduler(Placer(), patience=patience or Patience()), 0.0
        self.specs, self.nodes, self.refusals, self.evicted = {}, {}, {}, []
        # Whether kube-scheduler would offer a pod a node.
        self.offers = lambda spec, node: True
        # Whether an evicted pod is replaced at once, by one with a + after its name.
        self.replaces = False
        # Whether it is for other pods that kube-scheduler offers a pod no node.
        self.clashes = False
        # Whether an evicted pod stays terminating.
        self.hangs = lambda uid: False
        self.facts = lambda: Facts(budgets=self.budgets)
        self.reasons, self._started, self._ends_by = {}, {}, {}
        # By UID: when its owner was first told that it is idle.
        self.warned = {}
        self.budgets, self._queue, self._terminating = Budgets(), [], []
        for name, sizes in sizes_by_node.items():
            self.add_node(name, cards(name, *sizes))

    def fail_over(self):
        """To a scheduler that knows only what the API server shows."""
        old = self.scheduler
        self.scheduler = Scheduler(Placer(), patience=old._books.patience)
        for name in old.view.node_names:
            self.add_node(name, old.view.node(name).gpus, **old.view.labels(name))
            self.scheduler.room.shown_on(name, decode_kept(encode_kept(old.room.kept_on(name))))
        self.quotas(*(team.quota for team in old.view.teams()))
        for uid, spec in self.specs.items():
            if uid in self.nodes:
                self.see_bound(uid, old.view.promise(uid).footprint)
            else:
                self.scheduler.pod_pending(spec, True, self.now)
                self._queue.append(uid)

    def exempt(self, namespace="default"):
        self.scheduler.namespace_changed(namespace, exempt=True)

    def add_node(self, name, gpus, cpu=64, **labels):
        self.scheduler.device_changed(name, Inventory(gpus=gpus, served_by_agent=False))
        labels |= {"kubernetes.io/hostname": name}
        self.scheduler.node_changed(NodeTraits(name=name, labels=labels), (cpu * 1000, 512 * GI))

    def quotas(self, *quotas):
        self.scheduler.quotas_changed(quotas)

    def submit(
        self,
        name,
        *containers,
        team="default",
        priority=0,
        owner=None,
        kind="ReplicaSet",
        **details,
    ):
        manifest = pod_manifest(name, *containers, **details)
        manifest["metadata"] |= {"uid": name, "namespace": team}
        if owner:
            reference = {"kind": kind, "name": owner, "uid": owner, "controller": True}
            reference["apiVersion"] = "batch/v1" if kind == "Job" else "apps/v1"
            manifest["metadata"]["ownerReferences"] = [reference]
        manifest["spec"]["priority"] = priority
        spec = replace(unbound_pod(decode(manifest, FullPod)), created=int(self.now))
        self.create(spec)

    def create(self, spec):
        self.specs[spec.uid] = spec
        self.scheduler.pod_pending(spec, None, self.now)
        self._queue.append(spec.uid)

    def gang(self, gang, members, size=None, start=0, annotations=None, **details):
        stated = {names.GANG_NAME: gang, names.GANG_SIZE: str(size or members)}
        for index in range(start, start + members):
            self.submit(f"{gang}-{index}", annotations=stated | (annotations or {}), **details)

    def pods(self, prefix, count, **details):
        """One after the other, so that each is placed before the next exists."""
        for index in range(count):
            self.submit(f"{prefix}-{index}", **details)
            self.run(0.2)

    def end(self, *uids):
        for uid in uids:
            del self.specs[uid]
            for each in (self.nodes, self._started, self._ends_by):
                each.pop(uid, None)
            self.scheduler.pod_gone(uid, self.now)

    def mark(self, uid, **marks):
        """Of a bound pod."""
        self.specs[uid] = replace(self.specs[uid], marks=replace(self.specs[uid].marks, **marks))
        self.see_bound(uid, self.scheduler.view.promise(uid).footprint)

    def annotate(self, uid, **marks):
        """Of a pod that waits."""
        self.specs[uid] = replace(self.specs[uid], marks=replace(self.specs[uid].marks, **marks))
        self.scheduler.pod_pending(self.specs[uid], True, self.now)

    def measure(self, **uses):
        """Have every node's agent report these pods, by UID."""
        record = UseRecord(version=1, time=int(self.now), period_seconds=120, pods=uses)
        for node in self.scheduler.view.node_names:
            self.scheduler.use_measured(node, record, self.now)

    def terminate(self, uid, grace=30):
        self._ends_by[uid] = self.now + grace
        self.see_bound(uid, self.scheduler.view.promise(uid).footprint)

    def end_all(self, prefix):
        self.end(*(uid for uid in list(self.specs) if uid.startswith(f"{prefix}-")))

    def bound(self):
        """How many pods are bound, by the part of their names before the dash."""
        return Counter(uid.partition("-")[0] for uid in self.nodes)

    def nodes_of(self, prefix):
        return Counter(node for uid, node in self.nodes.items() if uid.startswith(f"{prefix}-"))

    def run(self, seconds=3.0):
        end = self.now + seconds
        while self.now < end:
            self.end(*filter(self.specs.__contains__, self._terminating))
            queue, self._queue, self._terminating = dict.fromkeys(self._queue), [], []
            for uid in queue:
                self._attempt(uid)
            self.now += 0.25 if seconds < 100 else 2
            for action in self.scheduler.tick(self.now):
                self._carry_out(action)
        return self.bound()

    def see_bound(self, uid, footprint):
        spec, self.nodes[uid] = self.specs[uid], footprint.node
        if uid not in self._started:  # As the binder notes it.
            marks = replace(spec.marks, admitted=self.scheduler.view.protects(spec))
            spec = self.specs[uid] = replace(spec, marks=marks)
        self.scheduler.pod_bound(
            uid,
            footprint,
            priority=spec.priority,
            namespace=spec.namespace,
            created=spec.created,
            started=self._started.setdefault(uid, self.now),
            marks=spec.marks,
            membership=spec.membership,
            replica=replica_of(spec),
            ends_by=self._ends_by.get(uid),
            now=self.now,
        )

    def _attempt(self, uid):
        spec, scheduler = self.specs.get(uid), self.scheduler
        if spec is None or uid in self.nodes:
            return
        offered = [
            node for node in scheduler._nodes.suitable(spec.rules) if self.offers(spec, node)
        ]
        if not offered:
            scheduler.pod_pending(spec, False, self.now, clashes=self.clashes)
            return
        passed, refused = scheduler.filter(spec, offered, self.now, pick=True)
        self.refusals[uid] = " ".join(map(str, refused))
        if not passed and spec.unschedulable_since is None:
            self.specs[uid] = replace(spec, unschedulable_since=self.now)
        if passed and (outcome := scheduler.bind(spec, passed[0], self.now)) is not None:
            assert not isinstance(outcome, Refusal), outcome
            self.see_bound(uid, scheduler.view.promise(uid).footprint)

    def _carry_out(self, action):
        match action:
            case Wake(pod) | Dismiss(pod):
                self._queue.append(pod.uid)
            case Bind(pod):
                self.see_bound(pod.uid, self.scheduler.view.promise(pod.uid).footprint)
            case MakeRoom(pod):
                plan = self.scheduler.room.make(pod.uid, self.now, self.facts())
                self._evict(plan.victims if plan else ())
            case Evict(plan):
                assert not isinstance(self.scheduler.room.commit(plan, self.now), Stale)
                self._evict(plan.victims)
            case StopExcess(node):
                while plan := self.scheduler.room.find_offender(node, self.now):
                    assert not isinstance(self.scheduler.room.commit(plan, self.now), Stale)
                    self._evict(plan.victims)
            case WarnIdle(uid):
                self.warned.setdefault(uid, self.now)
            case MarkReplacement(pod):
                self.annotate(pod.uid, replaces_idle=True)
            case RefuseMove(uid, reason=reason):
                self.refusals[uid] = reason
            case Announce(pod, reserved) if pod.uid in self.specs:
                self.specs[pod.uid] = replace(self.specs[pod.uid], reserved=reserved)
                if pod.uid not in self.nodes:
                    self.scheduler.pod_pending(self.specs[pod.uid], True, self.now)

    def _evict(self, victims):
        uids = [victim.uid for victim in victims]
        for victim in victims:
            self.reasons[victim.uid] = victim.reason
            self.terminate(victim.uid)
        self.evicted += uids
        self._terminating += [uid for uid in uids if not self.hangs(uid)]
        for spec in [self.specs[uid] for uid in uids if self.replaces]:
            fresh = {"unschedulable_since": None, "nominated_node": "", "reserved": None}
            self.create(replace(spec, uid=f"{spec.uid}+", created=int(self.now), **fresh))
