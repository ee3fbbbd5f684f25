"""A scheduler in a cluster where nothing fails, run for a while at a time."""

from collections import Counter

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.quantity import GI
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.team_quota import parse_quota
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.full_pod import FullPod
from gpuslice.scheduling.actions import Announce, Bind, Clear, Dismiss, Move, Release, Wake
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.room.victims import Budgets
from gpuslice.scheduling.scheduler import Scheduler
from gpuslice.scheduling.state.replicas import replica_of
from tests.build import decode
from tests.stack import cards, pod_manifest


def quota(team, least=None, most=None):
    """Amounts are percentages of a card, or a map of resources."""
    least, most = ({names.GPU: it} if type(it) is int else it or {} for it in (least, most))
    return parse_quota(team, [team], least, most)


def clear(scheduler, uid, now, budgets=None):
    """What the extender does for a `Clear`. Returns the pods that it would evict."""
    agenda, pod = scheduler.agenda, scheduler.pods.get(uid)
    for right in agenda.rights(pod, now) if pod else ():
        search = agenda.search(uid, right, budgets or Budgets())
        clearance = search and search.run_to_end()
        if clearance and agenda.nominate(search, clearance, now):
            agenda.done(now, cleared=True)
            return [] if right.name == "RESERVE" else list(clearance.victims)
    agenda.done(now, cleared=False)
    return []


class Play:
    def __init__(self, patience=None, **sizes_by_node):
        self.scheduler, self.now = Scheduler(Placer(), patience=patience or Patience()), 0.0
        self.specs, self.nodes, self.refusals, self.evicted = {}, {}, {}, []
        # Whether kube-scheduler would offer a pod a node.
        self.offers = lambda spec, node: True
        # Whether an evicted pod is replaced at once, by one with a + after its name.
        self.replaces = False
        self.budgets, self._queue, self._terminating, self._made = Budgets(), [], [], 0
        for name, sizes in sizes_by_node.items():
            self.add_node(name, cards(name, *sizes))

    def fail_over(self):
        """To a scheduler that knows only what the API server shows."""
        old, self.scheduler = (
            self.scheduler,
            Scheduler(Placer(), patience=self.scheduler.gangs.patience),
        )
        for name in old.nodes.names:
            self.add_node(name, old.ledger.placer.node(name).gpus)
        for uid, spec in self.specs.items():
            if uid in self.nodes:
                self.see_bound(uid, old.ledger.get(uid).footprint)
            else:
                self.scheduler.pod_pending(spec, True, self.now)

    def add_node(self, name, gpus, cpu=64, **labels):
        self.scheduler.ledger.set_inventory(name, Inventory(gpus=gpus, served_by_agent=False))
        labels |= {"kubernetes.io/hostname": name}
        self.scheduler.node_changed(NodeTraits(name=name, labels=labels), (cpu * 1000, 512 * GI))

    def quotas(self, *quotas):
        self.scheduler.quotas_changed(quotas)

    def submit(self, name, *containers, team="default", priority=0, owner=None, **details):
        manifest, self._made = pod_manifest(name, *containers, **details), self._made + 1
        manifest["metadata"] |= {"uid": name, "namespace": team}
        if owner:
            reference = {"kind": "Job", "name": owner, "uid": owner, "controller": True}
            manifest["metadata"]["ownerReferences"] = [reference]
        manifest["spec"]["priority"] = priority
        spec = replace(unbound_pod(decode(manifest, FullPod)), created=self._made)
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
            self.nodes.pop(uid, None)
            self.scheduler.pod_gone(uid, self.now)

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

    def see_bound(self, uid, footprint, terminating=False):
        spec, self.nodes[uid] = self.specs[uid], footprint.node
        self.scheduler.pod_bound(
            uid,
            footprint,
            priority=spec.priority,
            namespace=spec.namespace,
            membership=spec.membership,
            replica=replica_of(spec),
            terminating=terminating,
            now=self.now,
        )

    def _attempt(self, uid):
        spec, scheduler = self.specs.get(uid), self.scheduler
        if spec is None or uid in self.nodes:
            return
        offered = [node for node in scheduler.nodes.suitable(spec.rules) if self.offers(spec, node)]
        if not offered:
            scheduler.pod_pending(spec, False, self.now)
            return
        passed, refused = scheduler.filter(spec, offered, self.now, pick=True)
        self.refusals[uid] = " ".join(map(str, refused))
        if passed and (outcome := scheduler.bind(spec, passed[0], self.now)) is not None:
            assert not isinstance(outcome, Refusal), outcome
            self.see_bound(uid, scheduler.ledger.get(uid).footprint)

    def _carry_out(self, action):
        match action:
            case Wake(pod) | Dismiss(pod):
                self._queue.append(pod.uid)
            case Bind(pod):
                self.see_bound(pod.uid, self.scheduler.ledger.get(pod.uid).footprint)
            case Clear(pod):
                self._evict(clear(self.scheduler, pod.uid, self.now, self.budgets))
            case Release(_, bound):
                self._evict(list(bound))
            case Announce(pod, reserved) if pod.uid in self.specs:
                self.specs[pod.uid] = replace(self.specs[pod.uid], reserved=reserved)
                if pod.uid not in self.nodes:
                    self.scheduler.pod_pending(self.specs[pod.uid], True, self.now)
            case Move(uid, refusal=""):
                self._evict([uid])
            case Move(uid, refusal=refusal):
                self.refusals[uid] = refusal

    def _evict(self, uids):
        for uid in uids:
            self.see_bound(uid, self.scheduler.ledger.get(uid).footprint, terminating=True)
        self.evicted += uids
        self._terminating += uids
        for spec in [self.specs[uid] for uid in uids if self.replaces]:
            self._made += 1
            self.create(replace(spec, uid=f"{spec.uid}+", created=self._made))
