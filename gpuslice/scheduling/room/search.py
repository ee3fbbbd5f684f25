"""Find the pods whose leaving lets a whole task fit, or find that none would.

Nodes are first priced one by one, so that the caller can attend to other things between them. The
members are then placed in one trial, which evicts on the cheapest node whenever one finds no room.
"""

from collections.abc import Collection, Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from gpuslice.domain.demand import Role
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.victims import Harm, harm_of
from gpuslice.scheduling.gangs.gangs import Gangs
from gpuslice.scheduling.gangs.planner import Task, shapes_of
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.room.pricing import Evictions, Prices
from gpuslice.scheduling.room.relocations import Rehousing, Relocations
from gpuslice.scheduling.room.relocator import Relocator, replacement_of
from gpuslice.scheduling.room.victims import Budgets, Right, Victims
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.promise import Promise, State
from gpuslice.scheduling.teams.usage import Maxes

MAX_DOMAINS_TRIED = 64
MAX_DOMAINS_COMPARED = 8
# What the one trial may spend on pricing nodes again, and for each member besides.
_TRIAL_STEPS = 1_500
_STEPS_PER_MEMBER = 60
# For seeing which kinds of pod have room elsewhere.
_STEPS_FOR_LOOKS = 30_000


def lead_of(members: Iterable[PendingPod]) -> PendingPod:
    """The one whose right to evict is the gang's: the least urgent that asks for a GPU."""
    return min(members, key=lambda pod: (not pod.demand.containers, pod.spec.priority, pod.rank))


@dataclass(frozen=True)
class Clearance:
    lead: PendingPod
    right: Right
    # By UID: where each member goes, whom that evicts, and who is leaving anyway.
    members: Mapping[str, Promise]
    victims: Mapping[str, Promise]
    awaited: Mapping[str, Promise]
    # The other pods whose nominations are in the way.
    displaced: Collection[str]
    harm: Harm
    # For a move, by each victim's UID: the slice for its replacement.
    replacements: Mapping[str, Promise]


class Search:
    def __init__(
        self, books: Books, gangs: Gangs, task: Task, right: Right, budgets: Budgets
    ) -> None:
        self._ledger = books.ledger
        self._books = books
        self._teams = books.teams
        self._fitter = books.fitter
        self._gangs = gangs
        self._task = task
        self._right = right
        self._budgets = budgets
        self._lead = lead_of(task.pods)
        self._gang = gangs.roster.gang_of(self._lead.uid)
        self._prices = Prices(books, right)
        self._rehousing = Rehousing(books, self._prices)
        self._relocator, self._looks = Relocator(books), SearchBudget(_STEPS_FOR_LOOKS)

    def run(self) -> Generator[None, None, Clearance | None]:
        if self._right is Right.MOVE and not self._has_compute_in_all():
            return None
        lowest = self._victims().lowest_by_node()
        best, found = None, 0
        for domain, nodes in self._domains(lowest)[:MAX_DOMAINS_TRIED]:
            yield
            yield from self._prices.first_pass(shapes_of(self._task), nodes, self._victims())
            if self._right is Right.MOVE:
                yield from self._rehousing.weed_out(shapes_of(self._task))
            if clearance := self._settle(domain, {node: lowest[node] for node in nodes}):
                best = clearance if best is None or clearance.harm < best.harm else best
                found += 1
            if found == MAX_DOMAINS_COMPARED:
                break
        return best

    def run_to_end(self) -> Clearance | None:
        """For a caller that has nothing else to do between the steps."""
        steps = self.run()
        try:
            while True:
                next(steps)
        except StopIteration as stop:
            clearance: Clearance | None = stop.value
            return clearance

    def still_holds(self, clearance: Clearance) -> bool:
        ledger, victims = self._ledger, self._victims()
        if not self._can_rehouse(clearance):
            return False
        with ledger.what_if():
            self._lift(clearance.displaced)
            for uid, promise in clearance.replacements.items():
                ledger.put(replacement_of(uid), promise)
            allowances = victims.allowances()
            going = {uid: it for uid in clearance.victims if (it := ledger.get(uid))}
            whole = all(victims.pods_of(uid).keys() <= going.keys() for uid in going)
            draws = victims.draws(going)
            if not whole or draws is None or any(allowances.get(it, 0) < draws[it] for it in draws):
                return False
            for uid in going:
                ledger.drop(uid)
            if any(map(ledger.get, clearance.members)):
                return False
            for uid, promise in clearance.members.items():
                ledger.put(uid, promise)
            members = clearance.members.values()
            maxes = self._teams.drawn_on([*members, *clearance.replacements.values()])
            return self._fits(members, maxes)

    def _has_compute_in_all(self) -> bool:
        """Moves make no room, they only gather it. On a full cluster this spares most searches."""
        with self._ledger.what_if():
            nominations = self._ledger.in_state(State.NOMINATED).items()
            self._lift([uid for uid, it in nominations if self._outranks(uid, it)])
            totals = self._ledger.placer.totals().by_model.values()
        needs = sorted(
            sum(it.request.count * it.request.core for it in containers if it.role is not Role.INIT)
            for containers in (pod.demand.containers for pod in self._task.pods)
        )
        free = sum(it.core_percent - it.granted_core_percent for it in totals)
        return sum(needs[: self._task.least]) <= free

    def _can_rehouse(self, clearance: Clearance) -> bool:
        """Still, and while the victims run."""
        replicas, kept = self._books.replicas, clearance.replacements
        if not all(replicas.consents(uid) and self._relocator.can_move(uid) for uid in kept):
            return False
        with self._ledger.what_if():
            self._lift_own()
            for uid, promise in kept.items():
                self._ledger.put(replacement_of(uid), promise)
            return self._fits(kept.values(), set())

    def _victims(self) -> Victims:
        may_be_moved = partial(self._relocator.may_be_moved, budget=self._looks)
        return Victims(self._books, self._lead, self._right, self._budgets, may_be_moved)

    def _domains(self, lowest: Mapping[str, int]) -> list[tuple[Collection[str], list[str]]]:
        """Those where a pod is leaving or could be made to, each with its victims' nodes."""
        leaving = {it.node for it in map(self._ledger.get, self._ledger.leaving()) if it}
        domains = []
        for domain, _ in self._gangs.planner.domains(self._task, SearchBudget()):
            nodes = [it for it in domain if it in lowest and it not in self._task.barred]
            if nodes or not leaving.isdisjoint(domain):
                domains.append((domain, sorted(nodes, key=lambda it: (lowest[it], it))))
        return sorted(domains, key=lambda it: [lowest[node] for node in it[1][:1]])

    def _settle(self, domain: Collection[str], lowest: Mapping[str, int]) -> Clearance | None:
        ledger, task = self._ledger, self._task
        if any(ledger.may_be_bound(pod.uid) for pod in task.pods):
            return None
        with ledger.what_if():
            nominations = dict(ledger.in_state(State.NOMINATED))
            behind = {uid: it for uid, it in nominations.items() if self._outranks(uid, it)}
            leaving = self._lift(behind)
            if any(ledger.get(pod.uid) for pod in task.pods):
                return None
            budget = SearchBudget(_TRIAL_STEPS + _STEPS_PER_MEMBER * task.least)
            means = self._books, self._prices, self._victims(), lowest, budget
            moves = self._right is Right.MOVE
            evictions = (
                Relocations(*means, self._rehousing, leaving | behind)
                if moves
                else Evictions(*means)
            )
            plan = self._gangs.planner.fill(
                task, shapes_of(task), domain, SearchBudget(), evictions.make_room
            )
            if not plan.complete:
                return None
            members = {pod.uid: ledger.in_state(State.HELD)[pod.uid] for pod in plan.nodes}
            # The most harmful is spared first.
            taken = sorted(evictions.taken, key=lambda it: harm_of([it[0]]), reverse=True)
            spare = partial(self._spare, members, self._teams.drawn_on(members.values()))
            needed = [(it, pods) for it, pods in taken if not spare(pods)]
            awaited = {uid: it for uid, it in leaving.items() if not spare({uid: it})}
            displaced = [uid for uid, it in behind.items() if not spare({uid: it})]
            victims = {uid: it for _, pods in needed for uid, it in pods.items()}
            if not (victims or awaited) or not self._is_entitled(members, victims):
                return None
            kept = ledger.in_state(State.AWAITED)
            replacements = {uid: kept[replacement_of(uid)] for uid in victims if moves}
        harm = harm_of([candidate for candidate, _ in needed])
        return Clearance(
            self._lead, self._right, members, victims, awaited, displaced, harm, replacements
        )

    def _lift(self, nominees: Collection[str]) -> dict[str, Promise]:
        """Drop the task's own room, these nominations, and the leaving pods, which it returns."""
        leaving = {uid: it for uid in self._ledger.leaving() if (it := self._ledger.get(uid))}
        self._lift_own()
        for uid in (*leaving, *(self._ledger.in_state(State.NOMINATED).keys() & nominees)):
            self._ledger.drop(uid)
        return leaving

    def _lift_own(self) -> None:
        if self._gang:
            self._gangs.kept.lift(self._gang)
        else:
            self._ledger.drop_reservation(self._lead.uid)

    def _outranks(self, uid: str, nomination: Promise) -> bool:
        spec, team = self._lead.spec, self._teams.of(nomination.namespace)
        if uid == self._lead.uid or (self._gang and uid in self._gang.members):
            return False
        if not self._right.preempts:
            return nomination.reserved and nomination.priority < spec.priority
        if not (team and self._teams.are_rivals(spec.namespace, nomination.namespace)):
            return nomination.priority < spec.priority
        gpus = self._ledger.placer.node(nomination.node).gpus
        return self._right is Right.RECLAIM and team.fullness(team.promised, gpus) > 1

    def _spare(
        self, members: Mapping[str, Promise], maxes: Maxes, pods: Mapping[str, Promise]
    ) -> bool:
        """Put the pods back, if the members fit all the same."""
        nodes = {it.node for it in pods.values()}
        with self._ledger.what_if() as trial:
            for uid, promise in pods.items():
                self._ledger.put(uid, promise)
            if self._fits([it for it in members.values() if it.node in nodes], maxes):
                trial.commit()
        return trial.committed

    def _fits(self, members: Collection[Promise], maxes: Maxes) -> bool:
        ledger = self._ledger
        return self._teams.are_within(maxes) and all(
            ledger.has_room_for(it.footprint) and ledger.has_host_for(it.footprint)
            for it in members
        )

    def _is_entitled(self, members: Mapping[str, Promise], victims: Mapping[str, Promise]) -> bool:
        """To evict another team's pod, all the members must be within their own team's min."""
        namespace = self._lead.spec.namespace
        rivals = (self._teams.are_rivals(namespace, it.namespace) for it in victims.values())
        if not self._right.preempts or not any(rivals):
            return True
        return all(
            (team := self._teams.of(promise.namespace))
            and (gpu := self._ledger.gpu(promise.node, card))
            and self._fitter.is_within_min(team, gpu, {})
            for promise in members.values()
            for card, _ in promise.footprint.shares
        )
