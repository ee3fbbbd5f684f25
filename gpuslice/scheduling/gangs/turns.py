"""A gang's turn, from its plan to its Bindings.

Every member's slice is held, and the members are woken. Each passes filter on its planned node and
then waits in bind, where kube-scheduler counts its CPU, ports and affinity. No Binding is written
until all have come that far.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from gpuslice.domain.gang import Holdup, Wait
from gpuslice.domain.placement import Placement, SearchBudget
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling.actions import Action, Bind, Dismiss, Report, Wake
from gpuslice.scheduling.gangs.domains import unmet_wishes
from gpuslice.scheduling.gangs.planner import GangPlanner, Task
from gpuslice.scheduling.gangs.seating import Seating
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.promise import State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang, Shortfall

# kube-scheduler backs a pod off for up to 10 s.
STALL_SECONDS = 15.0
# A turn that has made no progress for this long keeps no sounder gang waiting.
SLOW_SECONDS = 3.0
# Less than the httpTimeout of the printed config, after which kube-scheduler forgets a member.
MAX_TURN_SECONDS = 240.0
WAKE_AGAIN_SECONDS = 2.0
FIRST_REST_SECONDS = 10.0
LONGEST_REST_SECONDS = 120.0
# A gang whose turn fails after pods have gone for it costs nobody else for this long.
IN_VAIN_SECONDS = 600.0


@dataclass(eq=False)
class Turn:
    gang: Gang
    # Each member whose Binding has yet to be asked for.
    placements: dict[PendingPod, Placement]
    # False for members beyond the minimum, each of which binds as it comes.
    together: bool
    began: float
    progressed: float
    woken: float
    # Whether its room was made or kept for it, or it holds cards already.
    firm: bool = False
    passed: set[PendingPod] = field(default_factory=set)
    in_bind: set[PendingPod] = field(default_factory=set)
    bound: int = 0

    @property
    def absent(self) -> list[PendingPod]:
        return [pod for pod in self.placements if pod not in self.passed]

    def is_slow(self, now: float) -> bool:
        return now >= self.progressed + SLOW_SECONDS


class Turns:
    def __init__(self, books: Books, planner: GangPlanner) -> None:
        self.active: dict[Gang, Turn] = {}
        self.actions: list[Action] = []
        self._ledger = books.ledger
        self._nodes = books.nodes
        self._teams = books.teams
        self._roster = books.roster
        self._planner = planner

    def begin(self, short: Shortfall, plan: Seating, now: float, *, firm: bool) -> None:
        turn = Turn(short.gang, plan.placements, bool(short.needs), now, now, now, firm)
        self.active[short.gang], short.gang.holdup = turn, Holdup(Wait.TURN)
        terms = self._roster.terms(short.gang)
        for pod in turn.placements:
            pod.gang_terms = terms
        self._wake(pod for pod in turn.placements if pod.tried or self._nodes.are_sampled)

    def filter(
        self, gang: Gang, pod: PendingPod, nodes: Sequence[str], sampled: bool, now: float
    ) -> str | None:
        """The one node that a member may pass."""
        turn = self.active.get(gang)
        if turn is None or pod not in turn.placements:
            return None
        turn.passed.discard(pod)
        turn.in_bind.discard(pod)
        planned, named = self._node_of(pod), pod.spec.nominated_node
        if planned not in nodes:
            # kube-scheduler tries a nominated node alone first, and may not have looked at ours.
            if named != planned and (sampled or list(nodes) == [named]):
                self._wake([pod])
                return None
            if not self._move(turn, pod, nodes):
                gang.declined.add(planned)
                self.fail(gang, f"kube-scheduler offered {pod.spec.name} no node with room", now)
                return None
        turn.passed.add(pod)
        turn.progressed = now
        # It has no use for a wake, which would only make its Binding conflict.
        self.actions = [
            it for it in self.actions if not (type(it) is Wake and it.pod.uid == pod.uid)
        ]
        return self._node_of(pod)

    def arrive(self, gang: Gang, pod: PendingPod, node: str, now: float) -> Refusal | None:
        """None promises a `Bind` or a `Dismiss`."""
        turn = self.active.get(gang)
        if turn is None or pod not in turn.passed or node != self._node_of(pod):
            return Refusal(Cause.GANG, detail="its turn has ended")
        turn.in_bind.add(pod)
        turn.progressed = now
        self._bind_if_all_came(turn, now)
        return None

    def bound_by_another(self, gang: Gang, pod: PendingPod, now: float) -> None:
        """A shared kube-scheduler does not call us for a member that asks for no GPU."""
        if (turn := self.active.get(gang)) and turn.placements.pop(pod, None) is not None:
            if pod in turn.in_bind:
                self.actions.append(Dismiss(pod.spec, "the pod is bound already"))
            turn.passed.discard(pod)
            turn.in_bind.discard(pod)
            self._bind_if_all_came(turn, now)

    def tick(self, now: float, is_provisioning: Callable[[PendingPod], bool]) -> None:
        for turn in list(self.active.values()):
            if any(map(is_provisioning, turn.passed - turn.in_bind)):
                turn.progressed = now
            if now > min(turn.progressed + STALL_SECONDS, turn.began + MAX_TURN_SECONDS):
                late = turn.absent or [it for it in turn.placements if it not in turn.in_bind]
                turn.gang.declined.update(map(self._node_of, late))
                self.fail(turn.gang, f"kube-scheduler did not place {late[0].spec.name}", now)
            elif now > max(turn.progressed, turn.woken) + WAKE_AGAIN_SECONDS:
                turn.woken = now
                self._wake(turn.absent)
                self._bind(turn, _leaders(turn), now)

    def fail(self, gang: Gang, reason: str, now: float) -> None:
        """End the turn, and rest the gang."""
        if turn := self.active.get(gang):
            self.actions.append(Report(next(iter(turn.placements)).spec, turn.bound, reason))
            self.end(gang, reason)
            rest = FIRST_REST_SECONDS * 2 ** min(gang.failed_turns, 8)
            gang.rests_until = now + min(rest, LONGEST_REST_SECONDS)
            gang.failed_turns += 1
            if gang.has_evicted:
                gang.has_evicted, gang.evicts_after = False, now + IN_VAIN_SECONDS
            gang.holdup = Holdup(Wait.FAILED_TURN, reason)

    def end(self, gang: Gang, reason: str) -> None:
        if turn := self.active.pop(gang, None):
            gang.planned_at = -1
            self.actions += [Dismiss(pod.spec, reason) for pod in turn.in_bind]
            for pod in turn.placements:
                if pod.uid in self._ledger.in_state(State.HELD):
                    self._ledger.drop(pod.uid)
                if pod.directed:
                    pod.directed = False
                    self.actions.append(Wake(pod.spec, ""))

    def _node_of(self, pod: PendingPod) -> str:
        return self._ledger.in_state(State.HELD)[pod.uid].node

    def _wake(self, pods: Iterable[PendingPod]) -> None:
        """A sample may lack the planned node, so in a large cluster that is nominated."""
        for pod in pods:
            pod.directed = self._nodes.are_sampled or bool(pod.spec.nominated_node)
            self.actions.append(Wake(pod.spec, self._node_of(pod) if pod.directed else None))

    def _move(self, turn: Turn, pod: PendingPod, offered: Sequence[str]) -> bool:
        """To an offered node: alone, or else with all that have yet to pass filter."""
        short = self._roster.shortfall(turn.gang)
        if isinstance(short, Holdup):
            return False
        whole, members = Task.of(short), turn.gang.members
        for moving in ([pod], turn.absent) if turn.together else ([pod],):
            staying = turn.placements.keys() - moving
            task = Task(
                pods=moving,
                needs=Counter(members[it.uid].name for it in moving),
                anchors=[*whole.anchors, *((members[it.uid], self._node_of(it)) for it in staying)],
                topology_key=whole.topology_key,
                preferred=whole.preferred,
                only={pod.uid: offered},
            )
            with self._ledger.what_if() as trial:
                for each in moving:
                    self._ledger.drop(each.uid)
                if (plan := self._planner.plan(task, SearchBudget())).complete:
                    trial.commit()
                    turn.placements |= plan.placements
                    return True
        return False

    def _bind_if_all_came(self, turn: Turn, now: float) -> None:
        if not turn.together or len(turn.in_bind) == len(turn.placements):
            self._bind(turn, [pod for pod in turn.placements if pod in turn.in_bind], now)

    def _bind(self, turn: Turn, pods: Sequence[PendingPod], now: float) -> None:
        if not self._still_fit(pods):
            self.fail(turn.gang, "a card or the team's max changed during its turn", now)
            return
        for pod in pods:
            self.actions.append(Bind(pod.spec, self._node_of(pod), turn.placements.pop(pod)))
            self._ledger.amend(pod.uid, state=State.BINDING)
            turn.passed.remove(pod)
            turn.in_bind.remove(pod)
            turn.bound += 1
        if not turn.placements:
            gang = turn.gang
            if turn.together and pods:
                note = unmet_wishes(self._nodes, gang.stated)
                self.actions.append(Report(pods[0].spec, turn.bound, note=note))
            self.end(gang, "")
            gang.declined.clear()
            gang.has_evicted, gang.evicts_after = False, 0.0
            gang.failed_turns, gang.short_since, gang.part_bound_since = 0, None, None

    def _still_fit(self, pods: Sequence[PendingPod]) -> bool:
        """Nominations do not count, since they may lie on top of their victims."""
        ledger = self._ledger
        promises = [ledger.in_state(State.HELD)[pod.uid] for pod in pods]
        with ledger.what_if():
            for uid in list(ledger.in_state(State.NOMINATED)) if pods else ():
                ledger.drop(uid)
            within = self._teams.are_within(self._teams.drawn_on(promises))
            return within and all(ledger.has_room_for(it.footprint) for it in promises)


def _leaders(turn: Turn) -> list[PendingPod]:
    """The members in bind that all the absent ones have a required affinity to.

    From 1.32 kube-scheduler tries those again only when such a pod is bound, however we wake them.
    """
    leaders: set[PendingPod] = set()
    for pod in turn.absent:
        selectors = [it for it, _ in pod.spec.follows if not it.matches(pod.spec.labels)]
        its = {it for it in turn.in_bind if any(each.matches(it.spec.labels) for each in selectors)}
        if not its:
            return []
        leaders |= its
    return [pod for pod in turn.placements if pod in leaders]
