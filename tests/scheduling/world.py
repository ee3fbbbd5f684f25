"""A plain model of what surrounds the scheduler: an API server, its watch, and kube-scheduler."""

from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Role
from gpuslice.domain.footprint import footprint_of
from gpuslice.domain.inventory import NOTHING, Inventory
from gpuslice.domain.names import EXCLUSIVE
from gpuslice.domain.node_rules import NO_RULES, NodeRules, NodeTraits
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import place
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.actions import Keep, MakeRoom, Settle, Wake
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.placer import MAX_SCORE, Placer
from gpuslice.scheduling.pods import UnboundPod, replica_of
from gpuslice.scheduling.scheduler import AlreadyBoundError, Scheduler
from tests.build import demand
from tests.scheduling.shortcuts import assert_nothing_is_stale
from tests.stack import cards, container

GPUS = {"a": cards("a", 16, 16, 80), "b": cards("b", 14.56), "c": cards("c", 24, 24, 24, 24)}
CPU = 8_000


def random_demand(rng):
    def amounts():
        return rng.choice(
            [
                {"gpu": rng.choice([10, 33, 50, 100, 200])},
                {"ratio": rng.randint(1, 100)},
                {"core": rng.randint(1, 100), "memory": f"{rng.randint(1, 20_000)}Mi"},
                {"shared": 2, "memory": f"{rng.randint(2, 30)}Gi"},
                {},
            ]
        )

    inits = [container(f"i{n}", rng.random() < 0.5, **amounts()) for n in range(rng.choice([0, 2]))]
    apps = [container(f"a{n}", **amounts()) for n in range(rng.choice([1, 1, 3]))]
    alone = {EXCLUSIVE: str(rng.random() < 0.1)}
    return demand(*apps, spec={"initContainers": inits}, annotations=alone)


def moments(grants):
    """Each set of containers that runs at one time, worked out without `peak_shares`."""
    for index, grant in enumerate(grants):
        if grant.role is Role.INIT:
            yield [grant, *(each for each in grants[:index] if each.role is Role.SIDECAR)]
    yield [grant for grant in grants if grant.role is not Role.INIT]


def assert_not_oversold(placements):
    for field, limit in (("memory_bytes", lambda g: g.memory_bytes), ("core", lambda g: 100)):
        total = Counter()
        for grants in placements:
            worst = Counter()
            for running in moments(grants):
                now = Counter()
                for piece in (piece for grant in running for piece in grant.slices):
                    now[piece.uuid] += getattr(piece, field)
                worst |= now
            total += worst
        assert all(total[gpu.uuid] <= limit(gpu) for gpus in GPUS.values() for gpu in gpus)


@dataclass
class Pod:
    spec: UnboundPod
    # Where something that the scheduler does not know of, such as a volume, keeps it away.
    barred_from: str | None
    version: int = 0
    node: str | None = None
    grants: tuple = ()
    # Where kube-scheduler has sent it, until the bind is over.
    assumed_on: str | None = None
    queued: bool = True
    unschedulable: bool | None = None
    terminating: bool = False


class World:
    """Each public method is one step, which may come at any time."""

    ticks = (0.1, 0.1, 1, 7, 20)
    patience = Patience(reserve_after=0, move_after=0)

    def __init__(self, rng):
        self.rng, self.now, self.faulty = rng, 0.0, True
        self.pods, self.gpus, self.seen = {}, dict(GPUS), Counter()
        # The watch keeps its order. Requests, their replies and actions do not.
        self.events, self.in_flight, self.bindings = deque(), [], []
        self.kept = {}
        self._start()

    def _start(self):
        self.scheduler = Scheduler(Placer(), self.rng.choice([20, 400]), self.patience)
        for name in GPUS:
            self.scheduler.node_changed(
                NodeTraits(name=name, labels={"name": name}), (CPU, 0), self.kept.get(name, ())
            )
            self._publish(name)
        for pod in self.pods.values():
            self._announce(pod)
        while self.events:
            self.watch()

    def restart(self):
        """A new leader waits until no Binding can land, and lists everything."""
        self.events.clear(), self.in_flight.clear(), self.bindings.clear()
        for pod in self.pods.values():
            if pod.assumed_on:
                self._retry(pod)
        self._start()

    def create(self):
        self._announce(self.new_pod())

    def new_pod(self):
        rng, uid = self.rng, f"pod-{self.seen['created']}"
        self.seen["created"] += 1
        pinned = NodeRules(node_selector=frozenset({("name", rng.choice("abc"))}))
        spec = UnboundPod(
            uid=uid,
            demand=replace(random_demand(rng), cpu_millis=rng.choice([0, 0, 3_000])),
            priority=rng.choice([0, 0, 10, 20]),
            created=int(self.now),
            may_preempt=rng.random() < 0.5,
            rules=rng.choice([NO_RULES, NO_RULES, pinned]),
            prefers_pods=rng.random() < 0.3,
        )
        self.pods[uid] = Pod(spec, rng.choice([None] * 6 + list("abc")))
        return self.pods[uid]

    def delete(self, uid=None):
        if self.pods:
            uid = uid or self.rng.choice(list(self.pods))
            pod = self.pods.pop(uid)
            self.events.append(lambda: self.scheduler.pod_gone(uid, self.now))
            if pod.node or pod.assumed_on:
                self._requeue_those_short_of_cpu()

    def change_cards(self):
        name = self.rng.choice("abc")
        self.gpus[name] = tuple(replace(it, healthy=self.rng.random() < 0.8) for it in GPUS[name])
        self._publish(name)

    def watch(self):
        if self.events:
            self.events.popleft()()

    def deliver(self):
        if self.in_flight:
            self.in_flight.pop(self.rng.randrange(len(self.in_flight)))()

    def tick(self):
        self.now += self.rng.choice(self.ticks) if self.faulty else 0.5
        assert_nothing_is_stale(self.scheduler, self.now)
        for action in self.scheduler.tick(self.now):
            self._carry_out(action)

    def calm_down(self, seconds):
        """Nothing more arrives or fails."""
        self.faulty, end = False, self.now + seconds
        while self.now < end:
            for uid in [uid for uid, pod in self.pods.items() if pod.terminating]:
                self.delete(uid)
            self.tick()
            for _ in range(8):
                self.attempt()
                while self.events or self.in_flight:
                    self.watch(), self.deliver()
            self.assert_not_oversold()

    def attempt(self):
        """One scheduling cycle. This kube-scheduler never retries for the sake of a card."""
        queued = [pod for pod in self.pods.values() if pod.queued and not pod.node]
        if not (queued := [pod for pod in queued if not pod.assumed_on]):
            return
        pod, rng = self.rng.choice(queued), self.rng
        pod.queued, feasible = False, self.feasible(pod)
        sampled = len(feasible) > 1 and rng.random() < 0.4
        offers = [([rng.choice(feasible)], True) if sampled else (feasible, False)]
        if pod.spec.nominated_node in feasible:
            offers.insert(0, ([pod.spec.nominated_node], False))
        for nodes, sample in offers if feasible else ():
            pick = rng.random() < 0.7
            passed, _ = self.scheduler.filter(pod.spec, nodes, self.now, pick=pick, sampled=sample)
            if passed:
                scores = len(passed) > 1 and self.scheduler.prioritize(pod.spec, passed, self.now)
                agrees = scores and MAX_SCORE in scores and rng.random() < 0.8
                pod.assumed_on = passed[scores.index(MAX_SCORE)] if agrees else rng.choice(passed)
                self.in_flight.append(partial(self._bind, pod))
                return
        pod.unschedulable = True
        self._announce(pod)

    def feasible(self, pod):
        return [
            name
            for name in GPUS
            if name != pod.barred_from
            and pod.spec.rules.node_selector <= {("name", name)}
            and pod.spec.demand.cpu_millis + self._cpu_on(name) <= CPU
        ]

    def fits(self, pod, name):
        held = [peak_shares(it.grants) for it in self.pods.values() if it.node == name]
        used = [sum((it.get(gpu.uuid, NOTHING) for it in held), NOTHING) for gpu in self.gpus[name]]
        node = NodeState(name=name, inventory=self._inventory(name), used=tuple(used))
        return not isinstance(place(node, pod.spec.demand, lambda *_: 0), Refusal)

    def assert_not_oversold(self):
        """Even if every Binding that still can land does."""
        placements = {uid: pod.grants for uid, pod in self.pods.items() if pod.node}
        for pod, version, _, grants in self.bindings:
            if self._accepts(pod, version):
                assert pod.spec.uid not in placements
                placements[pod.spec.uid] = grants
        assert_not_oversold(placements.values())

    def _carry_out(self, action):
        carry_out = {
            Wake: self._wake,
            Settle: self._settle,
            MakeRoom: self._make_room,
            Keep: self._keep,
        }
        self.in_flight.append(partial(carry_out[type(action)], action))

    def _cpu_on(self, name):
        there = [pod for pod in self.pods.values() if name in (pod.node, pod.assumed_on)]
        return sum(pod.spec.demand.cpu_millis for pod in there)

    def _requeue_those_short_of_cpu(self):
        for pod in self.pods.values():
            pod.queued |= bool(pod.spec.demand.cpu_millis)

    def _inventory(self, name):
        return Inventory(gpus=self.gpus[name], served_by_agent=False)

    def _publish(self, name):
        self.events.append(partial(self.scheduler.device_changed, name, self._inventory(name)))

    def _announce(self, pod):
        pod.version += 1
        spec, scheduler, lacks_room = pod.spec, self.scheduler, pod.unschedulable
        if not pod.node:
            self.events.append(lambda: scheduler.pod_pending(spec, lacks_room, self.now))
            return
        footprint = footprint_of(pod.node, spec.demand, peak_shares(pod.grants))
        details = {"priority": spec.priority, "ends_by": self.now + 30 if pod.terminating else None}
        details |= {"namespace": spec.namespace, "membership": spec.membership, "now": self.now}
        details["replica"] = replica_of(spec)
        self.events.append(partial(scheduler.pod_bound, spec.uid, footprint, **details))

    def _retry(self, pod):
        pod.assumed_on = None
        self._requeue_those_short_of_cpu()
        if not pod.node and pod.spec.uid in self.pods:
            pod.queued = True

    def _fails(self, chance=0.2):
        return self.faulty and self.rng.random() < chance

    def _accepts(self, pod, version):
        return pod.spec.uid in self.pods and pod.version == version and not pod.node

    def _bind(self, pod):
        uid, node = pod.spec.uid, pod.assumed_on
        if uid not in self.scheduler._pods and (uid not in self.pods or pod.node):
            return self._retry(pod)
        try:
            grants = self.scheduler.bind(pod.spec, node, self.now)
        except AlreadyBoundError:
            return self._retry(pod)
        if isinstance(grants, Refusal):
            return self._retry(pod)
        return self._wait_for_gang(pod) if grants is None else self._send(pod, node, grants)

    def _send(self, pod, node, grants):
        binding, lost = (pod, pod.version, node, grants), self._fails()
        self.bindings.append(binding)
        self.in_flight.append(partial(self._land, binding, lost))
        if lost:
            self.seen["lost"] += 1
            self.in_flight.append(partial(self._reply, pod, None))

    def _land(self, binding, reply_lost):
        self.bindings.remove(binding)
        pod, version, node, grants = binding
        if landed := self._accepts(pod, version) and not self._fails():
            pod.node, pod.grants = node, grants
            self.seen["bound"] += 1
            self._announce(pod)
        if not reply_lost:
            self.in_flight.append(partial(self._reply, pod, landed))

    def _reply(self, pod, landed):
        if landed is False:
            self.scheduler.bind_failed(pod.spec.uid)
        else:
            self.scheduler.bind_unconfirmed(pod.spec.uid, self.now + (15 if landed else 0))
        self._retry(pod)

    def _settle(self, action):
        uid = action.pod.uid
        if self._fails() or (uid in self.pods and self.pods[uid].node):
            self.scheduler.bind_unconfirmed(uid, self.now + 1)
        elif uid not in self.pods:
            self.scheduler.pod_gone(uid, self.now)
        else:
            self._announce(self.pods[uid])
            self.in_flight.append(partial(self.scheduler.bind_failed, uid))

    def _wake(self, action):
        self.seen["wakes"] += 1
        if self._fails():
            self.scheduler.wake(action.pod.uid, self.now + 1)
        elif pod := self.pods.get(action.pod.uid):
            if action.nominated_node is not None:
                pod.spec = replace(pod.spec, nominated_node=action.nominated_node)
            pod.queued = True
            self._announce(pod)

    def _make_room(self, action):
        if plan := self.scheduler.room.make(action.pod.uid, self.now):
            self._evict(plan)

    def _keep(self, action):
        self.kept[action.node] = self.scheduler.room.kept_on(action.node)
        self.events.append(
            partial(self.scheduler.room.shown_on, action.node, self.kept[action.node])
        )

    def _evict(self, plan):
        for victim in filter(None, (self.pods.get(it.uid) for it in plan.victims)):
            self.seen["evicted"] += 1
            victim.terminating = True
            self._announce(victim)
