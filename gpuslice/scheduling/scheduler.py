"""The scheduler of the extender, the simulator and `explain`. Events go in, and actions come out.

Once a pod's node is known, its slice there is held: by filter if one node passes, else by
prioritize. Bind checks again on the node that kube-scheduler really chose.
"""

from collections.abc import Iterable, Sequence
from itertools import count

from msgspec.structs import replace

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.gang import Membership
from gpuslice.domain.names import ISOLATION_PROVIDER
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.placement import Placement, SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.selectors import Selector
from gpuslice.domain.team_quota import TeamQuota
from gpuslice.scheduling.actions import Action, Settle
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.patience import Patience
from gpuslice.scheduling.placer import MAX_SCORE, Placer
from gpuslice.scheduling.placing.attempts import Attempts, Filtered
from gpuslice.scheduling.placing.holds import Holds
from gpuslice.scheduling.placing.waitlist import NOMINATION_SECONDS, Waitlist
from gpuslice.scheduling.pods import PendingPod, UnboundPod, serial_of
from gpuslice.scheduling.preemption import Preemption
from gpuslice.scheduling.room.agenda import Agenda
from gpuslice.scheduling.room.moves import Moves
from gpuslice.scheduling.room.reservations import Reservations
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import Promise, State
from gpuslice.scheduling.state.replicas import Replica

# A pod that the watch has not shown by then may not exist.
UNWATCHED_SECONDS = 60.0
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
    ) -> None:
        self.books = books = Books(placer)
        patience = patience or Patience()
        self.ledger, self.nodes, self.pods = books.ledger, books.nodes, books.pods
        self.teams, self.fitter, self.replicas = books.teams, books.fitter, books.replicas
        self._waitlist = Waitlist(books)
        self._holds = Holds(books, self._waitlist)
        self.preemption = Preemption(books, self._waitlist)
        self._attempts = Attempts(books, self._waitlist, self._holds, self.preemption)
        self.gangs = Gangs(books, self._waitlist, patience)
        self.moves = Moves(books, patience.moves_per_hour)
        self.reservations = Reservations(books, self._waitlist, enabled=patience.reserve_after > 0)
        self.agenda = Agenda(books, self._waitlist, self.gangs, self.moves, self.reservations)
        self._steps_per_call = steps_per_call
        self._arrivals = count()
        # The pods that only kube-scheduler has told of, and when.
        self._unwatched: dict[str, float] = {}

    @property
    def waiting_pods(self) -> int:
        """The GPU pods that have no slice yet, whatever keeps them."""
        return sum(
            uid not in self._unwatched and not self._has_slice(uid)
            for uid, pod in self.pods.items()
            if pod.spec.asks_for_gpu
        )

    # What the API server shows.

    def node_changed(self, node: NodeTraits, cpu_millis_and_ram_bytes: tuple[int, int]) -> None:
        self.ledger.set_allocatable(node.name, cpu_millis_and_ram_bytes)
        provider = node.labels.get(ISOLATION_PROVIDER, "")
        self.ledger.set_labelled_isolation(node.name, provider.lower())
        if self.nodes.set(node.name, node):
            self.ledger.gained_room(node.name)

    def node_gone(self, name: str) -> None:
        self.ledger.set_allocatable(name, None)
        self.ledger.set_labelled_isolation(name, "")
        self.nodes.set(name, None)

    def quotas_changed(self, quotas: Sequence[TeamQuota]) -> None:
        if changed := self.teams.set_quotas(quotas):
            self._waitlist.quotas_changed(changed)
            self.agenda.reconsider()
            self.ledger.room_version += 1

    def pod_pending(self, spec: UnboundPod, lacks_room: bool | None, now: float) -> None:
        """`lacks_room` is whether kube-scheduler's last attempt failed for that, or None."""
        pod = self.track(spec, now)
        self._unwatched.pop(spec.uid, None)
        pod.tried |= lacks_room is not None
        if spec.membership:
            return
        if lacks_room and spec.demand.containers and pod not in self._waitlist:
            self._waitlist.add(pod)
            self._waitlist.search(pod)
            pod.short_since = now if pod.short_since is None else pod.short_since
        elif lacks_room is False and pod in self._waitlist:
            self._waitlist.remove(pod)

    def pod_bound(
        self,
        uid: str,
        footprint: Footprint,
        *,
        priority: int = 0,
        terminating: bool = False,
        affinity: Iterable[Selector] = (),
        namespace: str = "",
        created: int = 0,
        membership: Membership | None = None,
        replica: Replica | None = None,
        now: float = 0.0,
    ) -> None:
        """The first readable allocation stands, since an edit cannot move a container."""
        known = self.ledger.in_state(State.BOUND).get(uid)
        if known and not known.footprint.fault:
            footprint = replace(footprint, shares=known.footprint.shares, fault="")
        seen = known or self.pods.get(uid)
        bound = Promise(
            state=State.BOUND,
            footprint=footprint,
            priority=priority,
            namespace=namespace,
            serial=seen.serial if seen else serial_of(created, next(self._arrivals)),
            terminating=terminating,
        )
        self.ledger.put(uid, bound)
        self.nodes.set_pod_affinity(uid, affinity)
        if replica and (pod := self.pods.get(uid)) and pod.moved_from:
            replica = replace(replica, moved_from=pod.moved_from)
        self.replicas.set_bound(uid, None if terminating else replica, now)
        self._forget(uid, now, None if terminating else membership)

    def pod_gone(self, uid: str, now: float) -> None:
        self._forget(uid, now)
        self.nodes.set_pod_affinity(uid, ())
        self.replicas.set_bound(uid, None, now)
        self.moves.pod_gone(uid, now)
        if self.ledger.get(uid) and not self.gangs.kept.vacate(uid, now):
            self.ledger.drop(uid)
            self.preemption.victim_gone(uid, now)

    def pod_withdrawn(self, uid: str, now: float = 0.0) -> None:
        """It is unbound and terminating, or gated. A Binding may have landed all the same."""
        if not self.ledger.may_be_bound(uid):
            self._forget(uid, now)
            self.ledger.drop(uid)

    def volume_changed(self, claim: str, provisioning_on: str | None, now: float) -> None:
        self._holds.volume_changed(claim, provisioning_on, now)

    def is_new(self, uid: str) -> bool:
        """Whether the packing policy has yet to learn from this pod."""
        return not (self.pods[uid].learned if uid in self.pods else self.ledger.get(uid))

    def track(self, spec: UnboundPod, now: float) -> PendingPod:
        """The pod's record, made or brought up to date."""
        if (pod := self.pods.get(spec.uid)) is None:
            pod = PendingPod(spec, (-spec.priority, spec.created, next(self._arrivals)))
            if spec.uid and spec.uid not in self.ledger.in_state(State.BOUND):
                self.pods[spec.uid], self._unwatched[spec.uid] = pod, now
                self.gangs.set_member(spec.uid, spec.membership, now)
                self.replicas.set_controller(spec.uid, spec.controller)
                self.reservations.observe(spec)
                self.moves.hand_over(pod, now)
            return pod
        old, pod.spec = pod.spec, spec
        self.reservations.observe(spec, old.reserved)
        if (old.demand, old.rules) != (spec.demand, spec.rules):
            self._waitlist.remove(pod)
            self.gangs.edited(pod)
        if old.membership != spec.membership:
            self._waitlist.remove(pod)
            self.gangs.set_member(spec.uid, spec.membership, now)
            if not self.ledger.may_be_bound(spec.uid):
                self.ledger.drop(spec.uid)
        return pod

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
        self._holds.follow_volumes(now)
        pod, budget = self.track(spec, now), SearchBudget(self._steps_per_call)
        self._offer_room(now, self._steps_per_call / 2)
        self._attempts.begin(pod, nodes, now)
        if gang := self.gangs.roster.gang_of(pod.uid):
            return Filtered(*self.gangs.filter(gang, pod, nodes, sampled, now))
        return self._attempts.filter(pod, nodes, now, budget, pick=pick, sampled=sampled)

    def prioritize(self, spec: UnboundPod, nodes: Sequence[str], now: float) -> list[int]:
        pod, budget = self.track(spec, now), SearchBudget(self._steps_per_call)
        if self.gangs.roster.gang_of(pod.uid):  # Only a shared kube-scheduler asks this.
            planned = self.ledger.get(pod.uid)
            return [MAX_SCORE * bool(planned and planned.node == node) for node in nodes]
        return self._attempts.prioritize(pod, nodes, now, budget)

    def bind(self, spec: UnboundPod, node: str, now: float) -> Placement | Refusal | None:
        """Book the slices. Then tell the outcome, by `bind_failed` or `bind_unconfirmed`.

        None has the pod wait for its gang, until a tick brings its `Bind` or `Dismiss`.
        """
        pod = self.track(spec, now)
        if pod.uid not in self.pods or self.ledger.may_be_bound(pod.uid):
            raise AlreadyBoundError
        if gang := self.gangs.roster.gang_of(pod.uid):
            return self.gangs.turns.arrive(gang, pod, node, now)
        outcome = self._holds.grant(pod, node, State.BINDING, now)
        if isinstance(outcome, Refusal):
            self._holds.release(pod)
        return outcome

    def bind_abandoned(self, uid: str, reason: str, now: float) -> None:
        """kube-scheduler no longer counts on a member that waits in bind, or wants its room."""
        gang = self.gangs.roster.gang_of(uid)
        if gang and uid in self.ledger.in_state(State.HELD):
            self.gangs.turns.fail(gang, reason, now)

    # What came of our own requests.

    def bind_failed(self, uid: str) -> None:
        """It is certain that the pod is not bound, and that no Binding can still land."""
        if uid in self.ledger.in_state(State.BINDING):
            self.ledger.drop(uid)
            self._waitlist.search(self.pods[uid])

    def bind_unconfirmed(self, uid: str, check_at: float) -> None:
        """The pod is bound, or may be."""
        if uid in self.ledger.in_state(State.BINDING):
            self.ledger.amend(uid, state=State.UNKNOWN, deadline=check_at)

    def wake(self, uid: str, at: float) -> None:
        """Wake a waiting pod, as when waking it failed. Its nomination waits for that."""
        if (pod := self.pods.get(uid)) and pod in self._waitlist:
            self._waitlist.wake(pod, at)
            if nomination := self._waitlist.nomination(pod):
                self.ledger.amend(uid, deadline=max(nomination.deadline, at + NOMINATION_SECONDS))

    def tick(self, now: float, *, leading: bool = True) -> list[Action]:
        actions: list[Action] = []
        for uid in self._overdue(State.UNKNOWN, now):
            self.ledger.amend(uid, state=State.BINDING)
            actions.append(Settle(self.pods[uid].spec))
        if leading:
            self._holds.follow_volumes(now)
        self._expire(now)
        if leading:
            self._waitlist.run_searches(now, self._offer_room(now, self._steps_per_call))
            actions += [*self._waitlist.take_wakes(now), *self.preemption.take_due(now)]
            actions += self.agenda.take_due(now)
        actions += self.moves.tick(now, leading=leading)
        actions += self.reservations.tick(now, leading=leading)
        self.teams.refresh()
        return actions + self.gangs.tick(now, self._holds.is_provisioning, leading=leading)

    def _offer_room(self, now: float, steps: float) -> SearchBudget:
        """To single pods, and then to gangs, which take it from those that are behind them."""
        self.teams.refresh()
        self.reservations.renew(now)
        self.gangs.kept.renew_reservation()
        self._waitlist.offer_freed_room(now, budget := SearchBudget(steps))
        self.gangs.line.give_turns(now, SearchBudget(steps / 2))
        return budget

    def _expire(self, now: float) -> None:
        for uid in self._overdue(State.HELD, now):
            self._waitlist.withdraw(self.pods[uid], now)
        for uid in self._overdue(State.NOMINATED, now):
            nomination = self.ledger.in_state(State.NOMINATED)[uid]
            if not self.preemption.victims_are_terminating(nomination):
                self._waitlist.expire(self.pods[uid], nomination, now)
        for uid, since in list(self._unwatched.items()):
            if since + UNWATCHED_SECONDS <= now and not self.ledger.get(uid):
                self._forget(uid, now)

    def _overdue(self, state: State, now: float) -> list[str]:
        return [uid for uid, it in self.ledger.in_state(state).items() if it.deadline <= now]

    def _has_slice(self, uid: str) -> bool:
        return self.ledger.may_be_bound(uid) or uid in self.ledger.in_state(State.HELD)

    def _forget(self, uid: str, now: float, membership: Membership | None = None) -> None:
        """As a pending pod. A bound one keeps its `membership`."""
        self._unwatched.pop(uid, None)
        if pod := self.pods.pop(uid, None):
            self._waitlist.remove(pod)
            bound = uid in self.ledger.in_state(State.BOUND)
            self.reservations.forget(pod.spec, bound=bound)
            if not bound:
                self.replicas.set_controller(uid, "")
        self.gangs.set_member(uid, membership, now)
