"""The one way to make room: search on a fork, commit the plan, and then evict its victims."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.domain.inventory import Inventory
from gpuslice.domain.kept_room import Kept
from gpuslice.domain.steps import Steps, finish
from gpuslice.scheduling.actions import Action, Keep, WarnIdle
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.gangs.planner import Task
from gpuslice.scheduling.placing.backoff import Backoff
from gpuslice.scheduling.placing.waitlist import Waitlist
from gpuslice.scheduling.plan import NO_FACTS, Blocked, Budgets, Facts, Plan, Remedy, Stale
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.room.agenda import PROPOSAL_SECONDS, Agenda
from gpuslice.scheduling.room.backstop import Backstop
from gpuslice.scheduling.room.bursts import find_room_among_bursts
from gpuslice.scheduling.room.commit import Commits, still_holds
from gpuslice.scheduling.room.dead_ends import DeadEnds, Search
from gpuslice.scheduling.room.gathering import Gathering
from gpuslice.scheduling.room.handover import Handover
from gpuslice.scheduling.room.idle import Notices, Replacements
from gpuslice.scheduling.room.moves import Moves
from gpuslice.scheduling.room.release import find_release
from gpuslice.scheduling.room.reservations import Reservations
from gpuslice.scheduling.room.rules import MOVES
from gpuslice.scheduling.room.search import find_room
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.nodes import SMALLEST_SAMPLE
from gpuslice.scheduling.state.roster import Shortfall


class Room:
    def __init__(
        self,
        books: Books,
        waitlist: Waitlist,
        gangs: Gangs,
        moves: Moves,
        reservations: Reservations,
        backoff: Backoff,
    ) -> None:
        self._books = books
        self._ledger = books.ledger
        self._waitlist = waitlist
        self._gangs = gangs
        self._moves = moves
        self._reservations = reservations
        self._agenda = Agenda(books, waitlist, gangs, moves, reservations)
        self._commits = Commits(books, waitlist, gangs, moves, reservations, backoff)
        self._backstop, self._dead_ends = Backstop(books), DeadEnds(books)
        self._notices, self.replacements = Notices(books), Replacements(books)
        self.gathering = Gathering(books)
        self._handover = Handover(books, gangs.kept, moves, self._commits)

    # Making room.

    def remedies(self, uid: str, now: float) -> list[Remedy]:
        """Those that are due for a pod, or for the gang of this member, in order."""
        pod = self._books.pods.get(uid)
        return self._agenda.remedies(pod, now) if pod else []

    def find(
        self, uid: str, remedy: Remedy, now: float, facts: Facts = NO_FACTS
    ) -> Steps[Plan | Blocked]:
        """It changes no promise, so the scheduler may go on with other things between the steps."""
        books, gang = self._books, self._books.roster.gang_of(uid)
        yield from self._ledger.refreshing()
        if (task := self._task(uid, remedy)) is None:
            return Blocked()
        if remedy is Remedy.RELEASE:
            short = gang and books.roster.shortfall(gang)
            if not (gang and isinstance(short, Shortfall) and short.is_part_bound):
                return Blocked()
            is_due = self._agenda.is_stuck(gang, now)
            return (yield from find_release(books.fork(), short, facts, now, is_due=is_due))
        search = Search(task, remedy, facts, books.version)
        outcome: Plan | Blocked | None = self._dead_ends.answer(search, now)
        if outcome is None:
            outcome = yield from self._search(task, remedy, facts, now)
            if isinstance(outcome, Blocked):
                self._dead_ends.note(search, outcome, now)
        if remedy is Remedy.RECLAIM and isinstance(outcome, Blocked) and uid in books.pods:
            self._agenda.blocked(books.pods[uid], outcome, now)
        return outcome

    def _search(
        self, task: Task, remedy: Remedy, facts: Facts, now: float
    ) -> Steps[Plan | Blocked]:
        allowed = {**facts.budgets.allowed, MOVES: self._moves.allowance}
        facts = replace(facts, budgets=Budgets(facts.budgets.of, allowed))
        may_end = all(it.spec.may_preempt and not it.spec.marks.goes_last for it in task.pods)
        any_to_end = (remedy.preempts or remedy is Remedy.MOVE) and may_end and self._ledger.bursts
        displaces = remedy is Remedy.END_BURST or any_to_end
        search = find_room_among_bursts if displaces else find_room
        return search(self._books.fork(), task, remedy, facts, now)

    def find_offender(self, node: str, now: float, refused: Collection[str] = ()) -> Plan | None:
        """The backstop's next plan for the node, given whose eviction has been `refused`."""
        return self._backstop.find(node, now, refused)

    def commit(self, plan: Plan, now: float, facts: Facts = NO_FACTS) -> Sequence[Keep] | Stale:
        """Keep the plan's room. Do what this returns, evict, and tell if that `failed`."""
        claimant, pods = plan.claimant, self._books.pods
        waits = claimant is None or self._task(claimant.uid, plan.remedy) is not None
        if plan.is_needless or not (waits and plan.placements.keys() <= pods.keys()):
            return Stale()
        if plan.remedy is Remedy.BACKSTOP:  # No protection holds against it, and it keeps no room.
            holds = self._backstop.still_holds(plan, now)
        else:
            holds = still_holds(self._books, plan, now)
        if not holds:
            return Stale()
        self._commits.commit(plan, now, facts)
        self.replacements.committed(plan)
        return self._handover.take_changed()

    def make(self, uid: str, now: float, facts: Facts = NO_FACTS) -> Plan | None:
        """The whole answer to a `MakeRoom`, for a caller with all the facts and no other work."""
        plans = (finish(self.find(uid, it, now, facts)) for it in self.remedies(uid, now))
        sound = (it for it in plans if isinstance(it, Plan))
        plan = next(
            (it for it in sound if not isinstance(self.commit(it, now, facts), Stale)), None
        )
        self.done(uid, now, helped=plan is not None)
        return plan

    def failed(self, plan: Plan, evicted: Collection[str] = ()) -> None:
        self._commits.failed(plan, evicted)

    def done(self, uid: str, now: float, *, helped: bool) -> None:
        """The answer to each `MakeRoom`."""
        self._agenda.done(now, helped=helped)
        if (pod := self._books.pods.get(uid)) is None or pod.spec.membership:
            return
        pod.reopened = False
        if helped or self._ledger.has_room(uid):
            return
        if pod.offered is None and pod.vouched:
            # Ask for another sample of nodes, up to as many as cover the cluster.
            pod.samples_without_victims += 1
            sample = max(len(pod.vouched), SMALLEST_SAMPLE)
            if pod.samples_without_victims <= len(self._books.nodes) // sample:
                self._waitlist.wake(pod, now)

    # What the search does not know.

    def proposed(self, pod: PendingPod, victims: Mapping[str, frozenset[str]], now: float) -> None:
        """kube-scheduler would take the pod on these nodes, without those victims."""
        if (kept := self._waitlist.nomination(pod)) and kept.preempted:
            # Something else there may have been taken since, and the victims would go in vain.
            pod.reopened = bool(victims.get(kept.node, frozenset()) - self._ledger.leaving.keys())
        elif pod.spec.nominated_node and not kept:  # Or kube-scheduler would keep that room for it.
            pod.directed = True
            self._waitlist.wake(pod, now)
        same_attempt = pod.asked_at is not None and now <= pod.asked_at + 2 * PROPOSAL_SECONDS
        offered = [it for it, some in pod.vouched.items() if not some] if same_attempt else []
        pod.awaits_proposals_until = now
        self._agenda.vouched(pod, dict.fromkeys(offered, frozenset[str]()) | {**victims}, now)

    def refused(self, pod: PendingPod, nodes: Sequence[str], now: float) -> None:
        """Only our filter keeps the pod off these nodes."""
        if pod.spec.may_preempt and self._ledger.any_pod_below(pod.spec.priority):
            pod.awaits_proposals_until = now + PROPOSAL_SECONDS
            self._agenda.vouched(pod, dict.fromkeys(nodes, frozenset()), now)

    def pod_is_short(self) -> None:
        """For the first time, other pods have kept one from running."""
        self._agenda.pod_is_short()

    def bar(self, uid: str, nodes: Collection[str], now: float) -> None:
        """The replacement of a bound pod could not run on these nodes."""
        self._books.replicas.bar(uid, nodes, now)

    def device_changed(self, node: str, inventory: Inventory | None) -> None:
        self._backstop.device_changed(node, inventory)

    def use_changed(self, node: str) -> None:
        self._backstop.use_changed(node)
        self._notices.use_changed(node)

    def not_warned(self, warning: WarnIdle) -> None:
        """It stays until it has been. The node's next record brings another try."""
        self._books.offers.notices.get(warning.promise.node, {}).pop(warning.uid, None)

    def reconsider(self) -> None:
        self._agenda.reconsider()

    # Surviving a failover.

    def kept_on(self, node: str) -> list[Kept]:
        return self._handover.kept_on(node)

    def shown_on(self, node: str, kept: Sequence[Kept]) -> None:
        self._handover.observe(node, kept)

    def not_shown_on(self, node: str) -> None:
        self._handover.forget(node)

    def take_over(self, now: float) -> None:
        self._handover.take_over(now)

    def tick(self, now: float, *, leading: bool) -> list[Action]:
        self._commits.expire(now)
        if self._books.replicas.expire(now):
            self.reconsider()
        had_idle = self._books.offers.any_idle
        actions: list[Action] = [*self._notices.tick(now, leading=leading)]
        if self._books.offers.any_idle and not had_idle:
            self.reconsider()
        actions += self.replacements.tick(now, leading=leading)
        actions += self._agenda.take_due(now) if leading else []
        actions += self._backstop.tick(now, leading=leading)
        actions += self._moves.tick(now, leading=leading)
        actions += self._reservations.tick(now, leading=leading)
        if not leading:
            self._handover.stand_by()
        return [*actions, *self._handover.take_changed()] if leading else actions

    def _task(self, uid: str, remedy: Remedy) -> Task | None:
        """None if the pod no longer waits for room."""
        books, pod = self._books, self._books.pods.get(uid)
        if gang := books.roster.gang_of(uid):
            short = books.roster.shortfall(gang)
            if not isinstance(short, Shortfall) or short.absent or not short.waiting:
                return None
            if gang in self._gangs.turns.active or (gang.nominees and not gang.reserved):
                return None
            return Task.of(short, barred=frozenset(gang.declined), most=1)
        kept = self._ledger.in_state(State.NOMINATED).get(uid)
        if pod is None or (self._ledger.has_room(uid) and not (pod.reopened and kept)):
            return None
        given_up = self._reservations.ruled_out(pod) if remedy is Remedy.RESERVE else set()
        only: Collection[str] | None = None
        if kept and pod.reopened:  # Its earlier victims were there.
            only = [kept.node]
        elif remedy is Remedy.PREEMPT and pod.vouched:
            # Of a large cluster it names few nodes, which may have none of the team's pods.
            partial = books.nodes.are_sampled and books.teams.of(pod.spec)
            only = None if partial else pod.vouched
        suitable = books.nodes.suitable(pod.spec.rules)
        confined = {} if only is None else {uid: dict.fromkeys(filter(suitable.__contains__, only))}
        return Task(pods=[pod], barred=pod.declined | given_up, only=confined)
