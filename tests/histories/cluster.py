"""A busy cluster: controllers replace what is evicted, victims may hang, and leaders fail.

Nothing here is lost or late. `tests/scheduling/world.py` has those histories.
"""

import random
from collections import Counter
from itertools import count, islice
from math import inf

from msgspec.structs import replace

from gpuslice.domain.demand import Policy
from gpuslice.domain.gang_terms import Owner, Template
from gpuslice.domain.kept_room import decode_kept, encode_kept
from gpuslice.domain.names import SLICE_RESOURCES
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.reasons import Reason
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling import actions
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.plan import Blocked, Budgets, Facts, NodeFacts, Plan, Remedy, Stale
from gpuslice.scheduling.pods import JobTerms, replica_of
from gpuslice.scheduling.scheduler import Scheduler
from tests.histories.greed import Greed
from tests.histories.resizing import Resizing
from tests.histories.tenants import EXEMPT, MOVABLE_NAMESPACES, TEAMS, Pod, random_workload
from tests.histories.thrift import Thrift
from tests.histories.tree import Tree
from tests.scheduling.shortcuts import assert_nothing_is_stale
from tests.stack import cards

CPUS = 32
GRACE_SECONDS = 5
TOTALS = ("cpu", 1_000 * CPUS), *((it, 10**9) for it in ("pods", *SLICE_RESOURCES))


def _show_owner(scheduler, workload):
    if workload.whole:
        owner = Owner(templates={"": Template(pods=workload.replicas)}, generation=workload.edits)
        scheduler.owner_changed(workload.spec.membership.unit.owner, owner)


class Cluster:
    def __init__(
        self, rng, referee, *, patient=False, greedy=False, thrifty=False, resizes=False, slow=False
    ):
        """In a patient cluster few pods may preempt and time flies, so that waits run out.

        A slow kube-scheduler is a dedicated one that samples the nodes, and is held up at times.
        """
        self._patient = patient
        self._slow, self._held_up = slow and random.Random(f"slow {rng.getstate()}"), False
        self.rng, self.now, self.seen, self.referee = rng, 1.7e9, Counter(), referee(self)
        sizes = [rng.choice([1, 2, 4, 4]) for _ in range(rng.randint(2, 4))]
        self.gpus = {f"n{at}": cards(f"n{at}", *[80] * size) for at, size in enumerate([4, *sizes])}
        self.cards = sum(map(len, self.gpus.values()))
        self.patience = Patience(
            60, 10 if patient else 40, 20, 3_600, rng.choice([0, 0, 15]), 30, 120
        )
        chance = 0.3 if patient else 0.9
        # In percent of a card. The mins may well add up to more than there is.
        self.mins = {it: 50 * rng.randint(0, self.cards) for it in TEAMS if rng.random() < chance}
        self.maxes = {it: n + 100 * rng.randint(0, self.cards) for it, n in self.mins.items()}
        self.min_runtimes = {it: rng.choice([None, None, 0, 30]) for it in self.mins}
        self.policy = rng.choice([Policy.TIGHT, *[Policy.BINPACK] * 3])
        self.workloads, self.pods, self.kept, self.busy = {}, {}, {}, True
        # The percent of the cluster that is asked for.
        self._load, self._names = rng.choice([60, 90, 130]), count()
        self.greed = Greed(self, random.Random(repr(rng.getstate())), 0.3 * greedy)
        self.thrift = Thrift(self, random.Random(f"thrift {rng.getstate()}"), 0.5 * thrifty)
        self.resizing = Resizing(self, random.Random(f"resizing {rng.getstate()}"), 0.3 * resizes)
        self._scaling = random.Random(f"scaling {rng.getstate()}")
        planting = random.Random(f"tree {rng.getstate()}")
        self.tree = Tree(self, planting, flat=planting.random() < 0.3)
        self.fail_over()

    def labels(self, node):
        return {"name": node, "rack": str(int(node[1:]) // 2)}

    def configure(self, scheduler):
        for namespace in MOVABLE_NAMESPACES:
            scheduler.namespace_changed(namespace, movable=True)
        scheduler.namespace_changed(EXEMPT, exempt=True)
        scheduler.quotas_changed(list(self.tree.quotas()))
        for workload in self.workloads.values():
            if workload.kind == "Job":
                scheduler.job_changed(workload.name, JobTerms(workload.own_terms))
            _show_owner(scheduler, workload)

    def fail_over(self):
        """The new leader has only what the API server shows, and a new kube-scheduler."""
        placer, dedicated = Placer(self.policy, self.policy), bool(self._slow)
        self.scheduler = scheduler = Scheduler(placer, inf, self.patience, dedicated=dedicated)
        self._search, self._in_bind, self._queue = None, {}, {}
        self.search_paused = False
        for node, inventory in self.greed.devices.items():
            scheduler.device_changed(node, inventory)
            traits = NodeTraits(name=node, labels=self.labels(node), allocatable=TOTALS)
            scheduler.node_changed(traits, (1_000 * CPUS, 0), decode_kept(self.kept.get(node)))
        self.configure(scheduler)
        self.thrift.show(scheduler)
        for pod in self.pods.values():
            self._show(pod)
            self._queue |= {} if pod.node else {pod.uid: pod}

    # What people and controllers do.

    def new_workload(self):
        name, plain = f"w{next(self._names)}", self._patient and self.rng.random() < 0.85
        self.tree.label(workload := random_workload(self.rng, name, list(self.gpus), plain=plain))
        return workload

    def start(self, workload):
        self.workloads[workload.name] = workload
        if workload.kind == "Job":
            self.scheduler.job_changed(workload.name, JobTerms(workload.own_terms))
        _show_owner(self.scheduler, workload)
        self._top_up(workload)

    def scale(self, workload, replicas):
        """Of a gang whose size is its owner's."""
        self.seen["gangs scaled"] += 1
        workload.replicas = workload.minimum = replicas
        workload.edits, workload.most_running = workload.edits + 1, len(workload.running)
        _show_owner(self.scheduler, workload)
        live = [it for it in workload.pods.values() if not it.ends_by]
        for pod in sorted(live, key=lambda it: not it.node)[replicas:]:
            self._remove(pod)
        self._top_up(workload)
        self.referee.claims = [it for it in self.referee.claims if it.workload is not workload]

    def delete(self, workload):
        del self.workloads[workload.name]
        self.scheduler.job_changed(workload.name, None)
        if workload.minimum:
            self.scheduler.owner_changed(workload.spec.membership.unit.owner, None)
        for pod in list(workload.pods.values()):
            self._remove(pod)

    def churn(self):
        rng = self.rng
        demand = sum(it.percent * it.replicas for it in self.workloads.values())
        while demand > self._load * self.cards:
            workloads = list(self.workloads.values())
            chances = [0.1 if it.backs_off_until > self.now - 60 else 1 for it in workloads]
            self.delete(done := rng.choices(workloads, chances)[0])
            demand -= done.percent * done.replicas
        self.greed.tempt(new := self.new_workload())
        self.thrift.tempt(new)
        if new.minimum == new.replicas and self._scaling.random() < 0.5:
            new.whole = True
            new.__post_init__()
        self.start(new)
        whole = [it for it in self.workloads.values() if it.whole]
        if whole and self._scaling.random() < 0.1:
            scaled = self._scaling.choice(whole)
            self.scale(scaled, self._scaling.choice([*{2, 3, 4, 5} - {scaled.replicas}]))
        if rng.random() < (0.5 if self._patient else 0.1) and (
            bound := [it for it in self.pods.values() if it.node]
        ):
            self._remove(crashed := rng.choice(bound))
            crashed.workload.backs_off_until = self.now + rng.choice([0, 120])
        if rng.random() < 0.005:
            self.seen["failovers"] += 1
            past_use = self.scheduler.view.past_use(self.now)
            self.fail_over()
            self.scheduler.past_use_restored(past_use)

    def step(self, seconds):
        self.now += seconds
        for pod in [it for it in self.pods.values() if it.ends_by and it.gone_at <= self.now]:
            self._remove(pod)
        for workload in self.workloads.values():
            self._top_up(workload)
        self.resizing.step()
        self.greed.step()
        self.thrift.step()
        may_stall = self._slow and self.busy and seconds < 5 and not self._held_up
        self._held_up = may_stall and self._slow.random() < 0.5
        for _ in range(3):
            assert_nothing_is_stale(self.scheduler, self.now)
            for action in self.scheduler.tick(self.now):
                self._carry_out(action)
            searched = self._go_on_searching()
            queue, self._queue = ({}, self._queue) if self._held_up else (self._queue, {})
            for pod in sorted(queue.values(), key=lambda it: -it.spec.priority):
                self._attempt(pod)
            if not (queue or searched):
                break
        self.referee.after_step()

    def calm_down(self, seconds):
        """Nothing arrives, ends or fails, and no more victims hang."""
        self.busy, end = False, self.now + seconds
        while self.now < end:
            self.step(4)

    def _top_up(self, workload):
        missing = workload.replicas - sum(not it.ends_by for it in workload.pods.values())
        for _ in range(0 if self.busy and self.now < workload.backs_off_until else missing):
            uid = f"{workload.name}-{next(self._names)}"
            pod = Pod(workload, replace(workload.spec, uid=uid, name=uid, created=int(self.now)))
            self.pods[uid] = workload.pods[uid] = self._queue[uid] = pod
            self.seen["pods"] += 1
            self._show(pod)

    def _remove(self, pod):
        del self.pods[pod.uid], pod.workload.pods[pod.uid]
        self._queue.pop(pod.uid, None)
        self.scheduler.pod_gone(pod.uid, self.now)
        if pod.node and pod.workload.port:
            self._queue |= {it.uid: it for it in self.pods.values() if it.workload.port}
        if pod.node and pod.workload.cpu:
            self._queue |= {
                it.uid: it for it in self.pods.values() if it.workload.cpu and not it.node
            }

    def _show(self, pod):
        spec = pod.spec
        if not pod.node:
            self.scheduler.pod_pending(spec, bool(spec.unschedulable_since) or None, self.now)
            return
        self.scheduler.pod_bound(
            pod.uid,
            pod.footprint(),
            priority=spec.priority,
            namespace=spec.namespace,
            created=spec.created,
            started=pod.started,
            marks=spec.marks,
            membership=spec.membership,
            gang_terms=pod.gang_terms,
            replica=replace(replica_of(spec), moved_from=pod.moved_from),
            ends_by=pod.ends_by,
            now=self.now,
        )

    # What kube-scheduler does.

    def _offered(self, workload):
        cpus = Counter()
        for other in self.pods.values() if workload.cpu else ():
            cpus[other.node or self._in_bind.get(other.uid)] += other.workload.cpu
        suitable = [workload.node] if workload.node else list(self.gpus)
        taken = {it.node for it in self.pods.values() if it.workload.port} if workload.port else ()
        return [it for it in suitable if cpus[it] + workload.cpu <= CPUS and it not in taken]

    def _filter(self, pod, offered):
        if self._slow and pod.spec.self_contained and not pod.spec.membership and offered[1:]:
            sample = [self._slow.choice(offered)]
            filtered = self.scheduler.filter(pod.spec, sample, self.now, pick=True, sampled=True)
            if filtered.nodes:
                self.seen["beyond the sample"] += filtered.nodes != sample
                assert filtered.nodes[0] in offered
                return filtered
        return self.scheduler.filter(pod.spec, offered, self.now, pick=True)

    def _attempt(self, pod):
        if pod.node or pod.uid in self._in_bind or pod.uid not in self.pods:
            return
        scheduler, workload = self.scheduler, pod.workload
        suitable, offered = [workload.node] if workload.node else self.gpus, self._offered(workload)
        passed, refused = self._filter(pod, offered) if offered else ([], {})
        backs_off = Refusal(Cause.BACKING_OFF) in refused
        pod.backs_off_since = (pod.backs_off_since or self.now) if backs_off else None
        self.seen["back-offs"] += backs_off
        if not passed:
            if pod.spec.unschedulable_since is None:
                pod.edit(unschedulable_since=self.now)
            self._show(pod)
            lower = [it for it in self.pods.values() if it.spec.priority < pod.spec.priority]
            lower = [it for it in lower if it.workload.cpu or (it.workload.port and workload.port)]
            proposals = {
                node: frozenset(it.uid for it in lower if it.node == node)
                for node in suitable
                if node not in offered
            }
            if proposals := {node: uids for node, uids in proposals.items() if uids}:
                scheduler.preempt(pod.spec, proposals, self.now)
        elif (grants := scheduler.bind(pod.spec, passed[0], self.now)) is None:
            self._in_bind[pod.uid] = passed[0]
        else:
            assert not isinstance(grants, Refusal), grants
            self._bind(pod, passed[0], grants)

    def _bind(self, pod, node, grants):
        view = self.scheduler.view
        pod.node, pod.grants, pod.started = node, grants, int(self.now)
        pod.moved_from, pod.gang_terms = view.moved_from(pod.uid), view.gang_terms(pod.uid)
        pod.edit(marks=replace(pod.spec.marks, admitted=view.protects(pod.spec)))
        self._show(pod)
        self.referee.bound(pod)
        self.thrift.bound(pod)

    # What the extender does.

    def _carry_out(self, action):
        pod = self.pods.get(action.pod.uid) if hasattr(action, "pod") else None
        match action:
            case actions.MakeRoom(spec):
                self._search = self._make_room(spec.uid)
            case actions.StopExcess(node):
                self._stop_excess(node)
            case actions.Keep(node):
                self.kept[node] = encode_kept(self.scheduler.room.kept_on(node))
            case actions.Bind(spec, node, grants):
                del self._in_bind[spec.uid]
                if pod:
                    self._bind(pod, node, grants)
            case actions.Overtake(_, node, grants):
                self.seen["overtakes"] += 1
                assert node in self._offered(pod.workload)
                self._bind(pod, node, grants)
            case actions.Dismiss(spec):
                del self._in_bind[spec.uid]
                self._queue |= {pod.uid: pod} if pod else {}
            case actions.WarnIdle(uid):
                self.thrift.warned(uid)
            case actions.MarkReplacement() if pod:
                self.thrift.annotate(pod)
                self._show(pod)
            case actions.Wake() if pod:
                self._queue[pod.uid] = pod
            case actions.Announce(_, reserved) if pod:
                self.seen["reservations"] += bool(reserved)
                pod.edit(reserved=reserved)
                self._show(pod)

    def _go_on_searching(self):
        """While it is busy, the cluster may change under a search."""
        if self._search is None:
            return False
        steps = self.rng.randint(1, 100) if self.busy and self.rng.random() < 0.2 else None
        if sum(1 for _ in islice(self._search, steps)) != steps:
            self._search = None
        self.search_paused = self._search is not None
        return True

    def _budgets(self):
        guarded = [it for it in self.workloads.values() if it.budget is not None]
        of = {uid: it.name for it in guarded for uid in it.pods}
        return Budgets(of, {it.name: it.disruptions_allowed for it in guarded})

    def _facts(self, uid):
        """What the extender reads of the nodes: here, who has the host port."""
        spec, nodes = self.pods[uid].spec if uid in self.pods else None, {}
        for node in self.gpus if spec and self.pods[uid].workload.port else ():
            there = self.pods.keys() & self.scheduler.view.promises_on(node)
            must_go = frozenset(it for it in there - {uid} if self.pods[it].workload.port)
            plenty = dict.fromkeys(spec.requests, 10**18)
            nodes[node] = NodeFacts(allocatable=plenty, must_go=must_go)
        return Facts(budgets=self._budgets(), nodes=nodes)

    def _make_room(self, uid):
        room, helped = self.scheduler.room, False
        for remedy in room.remedies(uid, self.now):
            plan = yield from room.find(uid, remedy, self.now, facts := self._facts(uid))
            if isinstance(plan, Plan) and not plan.is_needless:
                helped = self._commit(plan, facts)
                break
            if remedy is Remedy.RECLAIM and isinstance(plan, Blocked):
                self.referee.blocked(plan)
        room.done(uid, self.now, helped=helped)

    def _stop_excess(self, node):
        refused = set()
        while plan := self.scheduler.room.find_offender(node, self.now, refused):
            if not self._commit(plan, Facts()):
                refused.add(plan.victims[0].uid)
                self.seen["offenders under a budget"] += 1

    def _commit(self, plan, facts):
        victims = [pod for it in plan.victims if (pod := self.pods.get(it.uid)) and not pod.ends_by]
        draws = Counter(pod.workload for pod in victims if pod.workload.budget is not None)
        if any(count > workload.disruptions_allowed for workload, count in draws.items()):
            # No search finds the pod that is to yield, so only its eviction meets the budget.
            yields = plan.victims[0].reason is Reason.YIELDED
            assert self.busy or yields, "the plan breaks a disruption budget"
            return False  # The API server's rehearsal refuses it.
        if isinstance(kept := self.scheduler.room.commit(plan, self.now, facts), Stale):
            assert self.busy, "the plan is stale, though nothing has changed"
            self.seen["stale"] += 1
            return False
        self.referee.committed(plan, victims)
        for action in kept:
            self._carry_out(action)
        for pod in victims:
            hangs = self.busy and self.rng.random() < 0.03
            self.seen["hung"] += hangs
            pod.ends_by = int(self.now) + GRACE_SECONDS
            pod.gone_at = inf if hangs else self.now + self.rng.uniform(0, GRACE_SECONDS)
            self._show(pod)
        return True
