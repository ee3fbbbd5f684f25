"""The scheduler of the extender, the simulator and `explain`. Events go in, and actions come out.

Once a pod's node is known, its slice there is held: by filter if one node passes, else by
prioritize. Bind checks again on the node that kube-scheduler really chose.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.domain.demand import Demand
from gpuslice.domain.footprint import Footprint
from gpuslice.domain.gang import Membership, PodGroup
from gpuslice.domain.gang_terms import Owner
from gpuslice.domain.gang_unit import OwnerKey, OwnerKind
from gpuslice.domain.inventory import Inventory
from gpuslice.domain.kept_room import Kept
from gpuslice.domain.marks import NO_MARKS, Marks
from gpuslice.domain.measured_use import UseRecord
from gpuslice.domain.names import ISOLATION_PROVIDER
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.past_use import PastUse
from gpuslice.domain.placement import Placement, SearchBudget
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.domain.selectors import Selector
from gpuslice.domain.steps import Steps
from gpuslice.domain.team_quota import TeamQuota
from gpuslice.scheduling.actions import Action, Settle, Wake
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.patience import OVERDUE_SECONDS, Patience
from gpuslice.scheduling.placer import MAX_SCORE, Placer
from gpuslice.scheduling.placing.attempts import Attempts, Filtered
from gpuslice.scheduling.placing.backoff import Backoff
from gpuslice.scheduling.placing.clearances import Clearances
from gpuslice.scheduling.placing.holds import Holds
from gpuslice.scheduling.placing.overtaking import Overtaking
from gpuslice.scheduling.placing.waitlist import NOMINATION_SECONDS, Waitlist
from gpuslice.scheduling.pods import JobTerms, PendingPod, Replica, UnboundPod, serial_of
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.room.moves import Moves
from gpuslice.scheduling.room.reservations import Reservations
from gpuslice.scheduling.room.room import Room
from gpuslice.scheduling.scaling.emptying import Emptying
from gpuslice.scheduling.scaling.shortage import Shortage
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.resizes import Resizes
from gpuslice.scheduling.tracker import Tracker
from gpuslice.scheduling.view import View

# The search that one call may do. What is left goes on in later ticks.
STEPS_PER_CALL = 400


class AlreadyBoundError(Exception):
    """The pod is bound, or a Binding for it may still land."""


class Scheduler:
    def __init__(
        self,
        placer: Placer,
        steps_per_call: float = STEPS_PER_CALL,
        patience: Patience | None = None,
        *,
        dedicated: bool = False,
    ) -> None:
        """A `dedicated` kube-scheduler has only its stock filters, and asks about every pod."""
        self._books = books = Books(placer, patience or Patience(), dedicated=dedicated)
        self._ledger, self._nodes, self._pods = books.ledger, books.nodes, books.pods
        self._teams, self._replicas = books.teams, books.replicas
        self._waitlist = waitlist = Waitlist(books)
        self._holds = Holds(books, waitlist)
        self._attempts = Attempts(books, waitlist, self._holds)
        self._overtaking, self._stock = Overtaking(books, self._attempts), books.stock_filters
        self._clearances = Clearances(books)
        self._gangs = Gangs(books, waitlist)
        self._moves = Moves(books)
        self._reservations = Reservations(books, waitlist)
        self._backoff = backoff = Backoff()
        # The rest of the way in: questions, making room, and what an autoscaler needs.
        self.view = View(books, self._reservations)
        self.room = Room(books, waitlist, self._gangs, self._moves, self._reservations, backoff)
        self.shortage, self.emptying = Shortage(books, self._gangs), Emptying(books, self._moves)
        self.resizes = Resizes(books)
        self._tracker = Tracker(
            books,
            waitlist,
            self._gangs,
            self._moves,
            self._reservations,
            self._clearances,
            backoff,
            self.room.replacements,
        )
        self._steps_per_call = steps_per_call

    @property
    def waiting_pods(self) -> int:
        """The GPU pods that have no slice yet, whatever keeps them."""
        return len(self._backoff.waiting) + sum(
            uid not in self._tracker.unwatched and not self._has_slice(uid)
            for uid, pod in self._pods.items()
            if pod.spec.asks_for_gpu
        )

    # What the API server shows.

    def node_changed(
        self, node: NodeTraits, cpu_millis_and_ram_bytes: tuple[int, int], kept: Sequence[Kept] = ()
    ) -> None:
        self._ledger.set_allocatable(node.name, cpu_millis_and_ram_bytes)
        provider = node.labels.get(ISOLATION_PROVIDER, "")
        self._ledger.set_labelled_isolation(node.name, provider.lower())
        self.room.shown_on(node.name, kept)
        if self._nodes.set(node.name, node):
            self._ledger.gained_room(node.name)
            self._books.partitions.outdate()

    def node_gone(self, name: str) -> None:
        self._ledger.set_allocatable(name, None)
        self._ledger.set_labelled_isolation(name, "")
        self.room.shown_on(name, ())
        self._nodes.set(name, None)
        self._books.partitions.outdate()

    def device_changed(self, node: str, inventory: Inventory | None, fault: str = "") -> None:
        version, bursting = self._ledger.room_version, self._ledger.bursts.get(node, set())
        self._ledger.set_inventory(node, inventory, fault)
        if version != self._ledger.room_version:  # Most changes are only to its record of use.
            self._books.partitions.outdate()
        if self._ledger.bursts.get(node, bursting) - bursting:
            self.room.reconsider()
        self.room.device_changed(node, inventory)

    def use_measured(self, node: str, record: UseRecord | None, now: float) -> None:
        if self._books.measurements.set(node, record, now):
            self.room.use_changed(node)
            if self._books.offers.waiting_opportunists:
                self._ledger.gained_room(node)

    def quotas_changed(self, quotas: Sequence[TeamQuota]) -> None:
        if self._teams.set_quotas(quotas):
            self._teams_changed()

    def past_use_restored(self, record: PastUse) -> None:
        """As an earlier leader stored it. Tell this once the quotas and the pods are known."""
        self._books.fairness.restore(record)

    def namespace_changed(
        self, name: str, *, movable: bool = False, exempt: bool = False, idle_timeout: int = 0
    ) -> None:
        self._books.offers.set_namespace(name, idle_timeout)
        self._replicas.set_namespace(name, movable=movable)
        if self._teams.set_exempt(name, exempt=exempt):
            self._teams_changed()

    def job_changed(self, uid: str, terms: JobTerms | None) -> None:
        """None for one that makes no more pods."""
        self._replicas.set_job(uid, terms)

    def pod_group_changed(self, api_group: str, name: str, group: PodGroup | str | None) -> None:
        """Text says why it cannot be read."""
        self._gangs.set_pod_group(api_group, name, group)

    def owner_changed(self, key: OwnerKey, owner: Owner | str | None) -> None:
        """Text says why it gives a gang no size."""
        self._gangs.set_owner(key, owner)

    def owners_unlisted(self, kinds: Iterable[OwnerKind]) -> None:
        """The gangs of these kinds of owner wait until they are listed."""
        self._books.roster.set_unlisted(kinds)

    def member_succeeded(self, uid: str, membership: Membership | None) -> None:
        """None once that pod is deleted."""
        self._books.roster.set_succeeded(uid, membership)

    def pod_pending(
        self, spec: UnboundPod, lacks_room: bool | None, now: float, *, clashes: bool = False
    ) -> None:
        """`lacks_room` is whether kube-scheduler's last attempt failed for that, or None.

        `clashes` is whether it failed for other pods in some other way, such as their ports.
        """
        if self._tracker.backs_off(spec, now):
            return
        pod = self.track(spec, now)
        self._tracker.unwatched.pop(spec.uid, None)
        pod.tried |= lacks_room is not None
        pod.crowded = bool(lacks_room or clashes)
        if pod.crowded and pod.short_since is None:
            pod.short_since = now
            self.room.pod_is_short()
        if spec.membership:
            return
        if clashes and spec.demand.only_partitions:  # Their shortage is among those.
            lacks_room = True
        if lacks_room and spec.demand.takes_cards and pod not in self._waitlist:
            self._waitlist.add(pod)
            self._waitlist.search(pod)
        elif lacks_room is False and pod in self._waitlist:
            self._waitlist.remove(pod)

    def pod_nominated(self, uid: str, node: str) -> None:
        """The status.nominatedNodeName of any unbound pod, whatever it asks for."""
        self._stock.set_nominated(uid, node)

    def pod_bound(
        self,
        uid: str,
        footprint: Footprint,
        *,
        priority: int = 0,
        ends_by: float | None = None,
        affinity: Iterable[Selector] = (),
        shuns: Iterable[Selector] = (),
        gpu_requests: tuple[tuple[str, int], ...] = (),
        namespace: str = "",
        created: int = 0,
        started: float | None = None,
        marks: Marks = NO_MARKS,
        membership: Membership | None = None,
        gang_terms: str | None = None,
        replica: Replica | None = None,
        now: float = 0.0,
    ) -> None:
        """`ends_by` is the end of a terminating pod's grace period.

        The first readable allocation stands until a resize, since an edit cannot move a container.
        """
        known, terminating = self._ledger.in_state(State.BOUND).get(uid), ends_by is not None
        if known and not (old := known.footprint).fault and footprint.revision <= old.revision:
            footprint = replace(footprint, shares=old.shares, revision=old.revision, fault="")
        seen, leaves_by = known or self._pods.get(uid), known.leaves_by if known else None
        if started is None:
            started = known.started if known else now
        bound = Promise(
            state=State.BOUND,
            footprint=footprint,
            priority=priority,
            namespace=namespace,
            serial=seen.serial if seen else serial_of(created, next(self._tracker.arrivals)),
            marks=marks,
            started=min(started, now),
            leaves_by=leaves_by if ends_by is None else ends_by + OVERDUE_SECONDS,
            terminating=terminating,
            gpu_requests=gpu_requests,
        )
        self._ledger.put(uid, bound)
        self._books.offers.set_opportunist(uid, bound=bool(marks.spare_core and footprint.shares))
        self._nodes.set_pod_affinity(uid, affinity)
        if replica and (pod := self._pods.get(uid)) and pod.moved_from:
            replica = replace(replica, moved_from=pod.moved_from)
        self._replicas.set_bound(uid, None if terminating else replica, bound.started)
        self._tracker.forget(uid, now, None if terminating else membership, gang_terms)
        self._stock.set_anti_affinity(uid, shuns)

    def pod_gone(self, uid: str, now: float) -> None:
        self._tracker.forget(uid, now)
        self._nodes.set_pod_affinity(uid, ())
        self._replicas.set_bound(uid, None)
        self._moves.pod_gone(uid, now)
        self._backoff.pod_gone(uid)
        self._books.claimants.discard(uid)
        self._books.offers.set_opportunist(uid, bound=False)
        self.room.replacements.pod_gone(uid, now)
        if self._ledger.get(uid) and not self._gangs.kept.vacate(uid, now):
            self._ledger.drop(uid)
            self._waitlist.victim_gone(uid, now)

    def pod_withdrawn(self, uid: str, now: float = 0.0) -> None:
        """It is unbound and terminating, or gated. A Binding may have landed all the same."""
        if not self._ledger.may_be_bound(uid):
            self._tracker.forget(uid, now)
            self._ledger.drop(uid)

    def volume_changed(self, claim: str, provisioning_on: str | None, now: float) -> None:
        self._holds.volume_changed(claim, provisioning_on, now)

    def learn(self, uid: str, demand: Callable[[], Demand], *, backlog: bool = False) -> None:
        """Have the packing policy learn from a bound pod, unless it has."""
        if not (self._pods[uid].learned if uid in self._pods else self._ledger.get(uid)):
            self._ledger.learn(demand(), backlog=backlog)

    def warm_up(self) -> Steps[None]:
        """Build now what the first decision would have to."""
        yield from self._ledger.refreshing()
        self._ledger.placer.warm_up()
        self._teams.refresh()

    def track(self, spec: UnboundPod, now: float) -> PendingPod:
        return self._tracker.track(spec, now)

    # What kube-scheduler asks.

    def filter(
        self,
        spec: UnboundPod,
        nodes: Sequence[str],
        now: float,
        *,
        pick: bool = False,
        sampled: bool = False,
    ) -> Filtered:
        """With `pick`, only the best node passes, unless kube-scheduler has reason to score them.

        `sampled` says that kube-scheduler may have stopped before it had seen every node.
        """
        if self._tracker.backs_off(spec, now):
            return Filtered([], {Refusal(Cause.BACKING_OFF): list(nodes)})
        self._holds.follow_volumes(now)
        pod, budget = self.track(spec, now), SearchBudget(self._steps_per_call)
        self._offer_room(now, self._steps_per_call / 2)
        self._attempts.begin(pod, nodes, now)
        if gang := self._gangs.roster.gang_of(pod.uid):
            filtered = Filtered(*self._gangs.filter(gang, pod, nodes, sampled, now))
        else:
            filtered = self._attempts.filter(pod, nodes, now, budget, pick=pick, sampled=sampled)
        if filtered.nodes:
            self._overtaking.passed(now)
        elif not gang:
            self.room.refused(pod, nodes, now)
        return filtered

    def preempt(
        self, spec: UnboundPod, victims: Mapping[str, frozenset[str]], now: float
    ) -> list[str]:
        """It proposes these victims, by node. Returns the nodes on which it may delete them.

        Those are for a pod with no GPU whose victims have none either. Any other waits for a plan.
        """
        # A gang evicts for all its members at once.
        if spec.request_error or spec.membership or self._tracker.backs_off(spec, now):
            return []
        # From 1.38 it also names the nodes that only our filter refused, with no victim.
        deletions = {node: uids for node, uids in victims.items() if uids}
        plain = [node for node, uids in deletions.items() if all(map(self._is_plain, uids))]
        is_charged = spec.demand.partitions and self._teams.of(spec)
        if plain and not (spec.demand.containers or is_charged):
            return plain
        held, roster = self._ledger.in_state(State.HELD), self._books.roster
        in_bind = [[*filter(roster.gang_of, held.keys() & it)] for it in deletions.values()]
        if in_bind and all(in_bind) and not spec.demand.containers:
            for uid in in_bind[0]:  # That member's gang stands back.
                self.bind_abandoned(uid, "a more urgent pod needs its room", now)
        elif (pod := self.track(spec, now)).uid in self._pods:
            self.room.proposed(pod, victims, now)
        return []

    def prioritize(self, spec: UnboundPod, nodes: Sequence[str], now: float) -> list[int]:
        pod, budget = self.track(spec, now), SearchBudget(self._steps_per_call)
        if self._gangs.roster.gang_of(pod.uid):  # Only a shared kube-scheduler asks this.
            planned = self._ledger.get(pod.uid)
            return [MAX_SCORE * bool(planned and planned.node == node) for node in nodes]
        return self._attempts.prioritize(pod, nodes, now, budget)

    def bind(self, spec: UnboundPod, node: str, now: float) -> Placement | Refusal | None:
        """Book the slices. Then tell the outcome, by `bind_failed` or `bind_unconfirmed`.

        None has the pod wait for its gang, until a tick brings its `Bind` or `Dismiss`.
        """
        pod = self.track(spec, now)
        if pod.uid not in self._pods or self._ledger.may_be_bound(pod.uid):
            raise AlreadyBoundError
        if gang := self._gangs.roster.gang_of(pod.uid):
            return self._gangs.turns.arrive(gang, pod, node, now)
        self._stock.chosen(pod.uid)
        outcome: Placement | Refusal = Refusal(Cause.HOST_KEPT)
        # Another scheduler may have bound a pod there since, and kube-scheduler will not look.
        if node != pod.unoffered or self._stock.pass_on(pod, node):
            outcome = self._holds.grant(pod, node, State.BINDING, now)
        if isinstance(outcome, Refusal):
            self._holds.release(pod)
        return outcome

    def bind_abandoned(self, uid: str, reason: str, now: float) -> None:
        """kube-scheduler no longer counts on a member that waits in bind, or wants its room."""
        gang = self._gangs.roster.gang_of(uid)
        if gang and uid in self._ledger.in_state(State.HELD):
            self._gangs.turns.fail(gang, reason, now)

    # What came of our own requests.

    def bind_failed(self, uid: str) -> None:
        """It is certain that the pod is not bound, and that no Binding can still land."""
        if uid in self._ledger.in_state(State.BINDING):
            self._ledger.drop(uid)
            self._waitlist.search(self._pods[uid])

    def bind_unconfirmed(self, uid: str, check_at: float) -> None:
        """The pod is bound, or may be."""
        if uid in self._ledger.in_state(State.BINDING):
            self._ledger.amend(uid, state=State.UNKNOWN, deadline=check_at)

    def wake(self, uid: str, at: float) -> None:
        """Wake a waiting pod, as when waking it failed. Its nomination waits for that."""
        if (pod := self._pods.get(uid)) and pod in self._waitlist:
            self._waitlist.wake(pod, at)
            if nomination := self._waitlist.nomination(pod):
                self._ledger.amend(uid, deadline=max(nomination.deadline, at + NOMINATION_SECONDS))

    def tick(self, now: float, *, leading: bool = True) -> list[Action]:
        actions: list[Action] = []
        for uid in self._overdue(State.UNKNOWN, now):
            self._ledger.amend(uid, state=State.BINDING)
            actions.append(Settle(self._pods[uid].spec))
        actions += map(Wake, self._backoff.take_due(now))
        if leading:
            self._holds.follow_volumes(now)
        self._expire(now)
        if leading:
            self._waitlist.run_searches(now, self._offer_room(now, self._steps_per_call))
            actions += self._overtaking.tick(now)
            actions += self._waitlist.take_wakes(now)
            actions += self._clearances.tick(now)
        actions += self.room.tick(now, leading=leading)
        self._books.fairness.advance(now)
        return actions + self._gangs.tick(now, self._holds.is_provisioning, leading=leading)

    def _offer_room(self, now: float, steps: float) -> SearchBudget:
        """To single pods, and then to gangs, which take it from those that are behind them."""
        self._teams.refresh()
        self.room.take_over(now)
        self._reservations.renew(now)
        self._gangs.kept.renew_reservation()
        self.room.gathering.take_freed_room(now)
        self._gangs.line.give_way(now, SearchBudget(steps / 2))
        self._waitlist.offer_freed_room(now, budget := SearchBudget(steps))
        self._gangs.line.give_turns(now, SearchBudget(steps / 2))
        return budget

    def _expire(self, now: float) -> None:
        for uid in self._overdue(State.HELD, now):
            self._waitlist.withdraw(self._pods[uid], now)
        for uid in self._overdue(State.NOMINATED, now):
            nomination = self._ledger.in_state(State.NOMINATED)[uid]
            leaving = [self._ledger.is_on_its_way_out(it, now) for it in nomination.victims]
            if not (leaving and all(leaving)):
                for member in self.view.claimants(uid) if leaving else ():
                    self._pods[member].moves_after = 0.0  # The last moves have made no room.
                self._waitlist.expire(self._pods[uid], nomination, now)
        self._tracker.expire(now)

    def _teams_changed(self) -> None:
        self._waitlist.quotas_changed()
        self.room.reconsider()
        self._ledger.room_version += 1

    def _is_plain(self, uid: str) -> bool:
        """Whether none of our rules is about the pod."""
        promise = self._ledger.get(uid)
        charged = promise and self._teams.has_cards(promise.footprint) and self._teams.of(promise)
        ours = promise and (promise.footprint.shares or charged or self._teams.protects(promise))
        return not (ours or self._books.roster.gang_of(uid))

    def _overdue(self, state: State, now: float) -> list[str]:
        return [uid for uid, it in self._ledger.in_state(state).items() if it.deadline <= now]

    def _has_slice(self, uid: str) -> bool:
        return self._ledger.may_be_bound(uid) or uid in self._ledger.in_state(State.HELD)
