"""Which waiting gang gets a turn. One that is part-bound goes first; the rest queue as pods do.

Only a turn shows whether kube-scheduler will place a gang. So those in doubt go last, in rotation,
and their slow turns give way to any gang that is less so, and to single pods.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

from gpuslice.domain.gang import Holdup, Wait
from gpuslice.domain.placement import SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.gangs.domains import unknown_required
from gpuslice.scheduling.gangs.doubt import Doubt, doubt_of, has_failed_lately, uncounted_wants
from gpuslice.scheduling.gangs.kept import KeptRoom
from gpuslice.scheduling.gangs.moved import slices_kept_for, take_up
from gpuslice.scheduling.gangs.planner import GangPlanner, Task, shapes_of
from gpuslice.scheduling.gangs.seating import Seating
from gpuslice.scheduling.gangs.turns import Turns
from gpuslice.scheduling.placing.waitlist import Waitlist
from gpuslice.scheduling.pods import BY_RANK, PendingPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang, Shortfall
from gpuslice.scheduling.teams.order import Contender, waiting_order
from gpuslice.scheduling.teams.team import Total
from gpuslice.scheduling.teams.usage import Teams

_PLAN_STEPS = 8
# How often single pods are tried in the room of the slow turns.
_LOOK_SECONDS = 1.0


class Line:
    def __init__(
        self, books: Books, waitlist: Waitlist, planner: GangPlanner, turns: Turns, kept: KeptRoom
    ) -> None:
        self._books = books
        self._ledger = books.ledger
        self._waitlist = waitlist
        self._planner = planner
        self._turns = turns
        self._kept = kept
        # The gangs whose turns would give way.
        self._yielding: dict[Gang, Doubt] = {}
        self._looks_at = 0.0

    def give_way(self, now: float, budget: SearchBudget) -> None:
        """End the slow turns in doubt whose room a single pod needs, before that is offered."""
        yielding = [it for it in self._yielding if it in self._turns.active]
        if not yielding or now < self._looks_at:
            return
        self._looks_at = now + _LOOK_SECONDS
        roomless = (pod for pod in self._waitlist if not self._ledger.has_room(pod.uid))
        kinds = {(it.spec.namespace, it.demand, it.spec.rules): it for it in roomless}
        held = {it: [pod.uid for pod in self._turns.active[it].placements] for it in yielding}
        for pod in sorted(kinds.values(), key=lambda it: it.rank):
            if budget.spent:
                return
            if in_the_way := self._in_the_way_of(pod, held, budget):
                for gang in in_the_way:
                    reason = "kube-scheduler had not placed all of it when a pod needed its room"
                    self._turns.fail(gang, reason, now)
                return

    def _in_the_way_of(
        self, pod: PendingPod, held: Mapping[Gang, Sequence[str]], budget: SearchBudget
    ) -> list[Gang]:
        """The gangs that hold room on a node where the pod would else fit, or under its max."""
        books, ledger = self._books, self._ledger
        promises = {it: [ledger.in_state(State.HELD)[uid] for uid in held[it]] for it in held}
        team = books.teams.of(pod.spec) if books.fitter.at_limit(pod) else None
        nodes = {it.node for some in promises.values() for it in some}
        suitable = (it for it in books.nodes.suitable(pod.spec.rules) if team or it in nodes)
        budget.steps -= _PLAN_STEPS
        with ledger.what_if():
            for uid in (uid for uids in held.values() for uid in uids):
                ledger.drop(uid)
            open_to_it = [it for it in suitable if it not in pod.declined]
            fitting = books.fitter.filter(pod, open_to_it, budget)[0] if open_to_it else []
            node = next((it for it in fitting if ledger.placer.node(it).hosts(pod.demand)), None)
        return [
            gang
            for gang, some in promises.items()
            if node and any(it.node == node or (team and books.teams.of(it) is team) for it in some)
        ]

    def give_turns(self, now: float, budget: SearchBudget) -> None:
        self._note_slow_turns(now)
        version = self._ledger.room_version
        due = [
            gang
            for gang in self._books.roster.waiting
            if gang.planned_at != version and now >= gang.rests_until
            if gang not in self._turns.active
        ]
        # By what a gang asks for: why one ahead of it in line, which asked the same, waits.
        hopeless: dict[Hashable, Holdup] = {}
        line = self._in_order(due, now)
        while line and not (budget.spent and not line[-1].may_be_part_bound):
            if self._try(line.pop(), hopeless, now, budget) and self._books.teams:
                line = self._in_order(line, now)
        if line:  # So that room which keeps changing does not keep us from the end of the line.
            self._try(min(line, key=lambda gang: gang.planned_at), hopeless, now, budget)

    def ready(self, gang: Gang) -> Shortfall | None:
        """None, with the gang's holdup set, unless it has members to plan."""
        roster = self._books.roster
        short = roster.lacks_members(gang) or roster.shortfall(gang)
        if isinstance(short, Shortfall) and short.waiting and not short.absent:
            return short
        if isinstance(short, Shortfall):
            short = Holdup(Wait.MEMBERS, str(short.minimum)) if short.absent else Holdup(Wait.TURN)
        self._kept.drop_nominations(gang)
        gang.holdup, gang.planned_at = short, self._ledger.room_version
        gang.short_since = gang.part_bound_since = None
        return None

    def _note_slow_turns(self, now: float) -> None:
        yielding = {
            gang: doubt
            for gang, turn in self._turns.active.items()
            if turn.is_slow(now) and not (turn.firm or turn.bound)
            if (doubt := doubt_of(gang, now))
        }
        if yielding.items() - self._yielding.items():
            self._ledger.room_version += 1
        self._yielding = yielding

    def _in_order(self, gangs: Sequence[Gang], now: float) -> list[Gang]:
        """The first is last."""
        if not gangs[1:]:
            return list(gangs)
        by_lead = {gang.first: gang for gang in gangs}
        leads = sorted(by_lead, key=BY_RANK)
        line = map(by_lead.__getitem__, waiting_order(self._books, leads))

        def place(gang: Gang) -> tuple[bool, Doubt, float]:
            doubt = doubt_of(gang, now)
            return not gang.may_be_part_bound, doubt, gang.rests_until if doubt else 0.0

        return sorted(line, key=place)[::-1]

    def _try(
        self, gang: Gang, hopeless: dict[Hashable, Holdup], now: float, budget: SearchBudget
    ) -> bool:
        budget.steps -= 1
        if (short := self.ready(gang)) is None:
            return False
        since, gang.clocked = now if gang.clocked else _short_since(short, now), True
        if not short.is_part_bound:
            gang.part_bound_since = None
        elif gang.part_bound_since is None:
            gang.part_bound_since = since
        # Room that cost victims is not kept for long, so such a gang waits for no other.
        has_evicted = gang.nominees and not gang.reserved
        obstructed = gang.failed_turns or any(it.closes_node for it in gang.nominees.values())
        if has_evicted and obstructed and self._kept.waits_for_victims(gang):
            return False  # They may be in its way by something that the ledger does not count.
        moved = slices_kept_for(self._books, gang)
        # Until its old members are terminating, the move may yet be called off.
        is_leaving = moved and not gang.members.keys().isdisjoint(self._ledger.leaving)
        if is_leaving or not (has_evicted or self._outlasts_rivals(gang, now)):
            gang.holdup = Holdup(Wait.TURN)
            return False
        task = Task.of(short)
        has_kept_room = bool(moved) or self._kept.any_for(gang)
        kind = gang if short.placed or has_kept_room else _asked_for(self._books.teams, task)
        if kind not in hopeless:
            firm = short.is_part_bound or has_kept_room
            budget.steps -= _PLAN_STEPS
            if self._is_too_large(task):
                plan = Seating()
                gang.declined.clear()
            else:
                plan = self._seat(short, moved, now, budget)
            if plan.complete:
                gang.nominees, gang.reserved_until = {}, None
                self._turns.begin(short, plan, now, firm=firm)
                return True
            hopeless[kind] = Holdup(Wait.ROOM, str(short.minimum))
            if plan.at_max:
                hopeless[kind] = Holdup(Wait.TEAM_MAX, plan.at_max.detail)
            if unknown := unknown_required(self._books.nodes, gang.stated):
                hopeless[kind] = Holdup(Wait.UNREADABLE, unknown)
        gang.holdup, gang.planned_at = hopeless[kind], self._ledger.room_version
        gang.short_since = since if gang.short_since is None else gang.short_since
        return False

    def _seat(
        self, short: Shortfall, moved: Mapping[str, Promise], now: float, budget: SearchBudget
    ) -> Seating:
        declined = short.gang.declined
        plan = take_up(self._books, short, moved, budget) if moved else None
        plan = plan or self._as_nominated(short) or self._plan(short, declined, now, budget)
        if not plan.complete and declined:
            declined.clear()
            plan = self._plan(short, declined, now, budget)
        return plan

    def _is_too_large(self, task: Task) -> bool:
        """On a full cluster this spares most plans. Only a plan tells which max stops a gang."""
        if task.least_compute <= self._ledger.unbound_compute():
            return False
        return not any(self._books.fitter.at_limit(shape[0]) for shape in shapes_of(task))

    def _outlasts_rivals(self, gang: Gang, now: float) -> bool:
        """False while it must wait for a turn that may want the same uncounted thing."""
        active = self._turns.active
        wants = uncounted_wants(gang) if active else set()
        rivals = [it for it in active if wants and wants & uncounted_wants(it)]
        yielding = self._yielding_to(gang, now)
        # Side by side both may fail, but only once: they are then in doubt.
        ventures = not has_failed_lately(gang, now)
        return all(it in yielding or (ventures and active[it].is_slow(now)) for it in rivals)

    def _yielding_to(self, gang: Gang, now: float) -> list[Gang]:
        active, own = self._turns.active, doubt_of(gang, now) if self._yielding else Doubt.NONE
        return [it for it, doubt in self._yielding.items() if doubt > own and it in active]

    def _end_turns_in_the_way(
        self, gang: Gang, others: Sequence[Gang], displaced: Collection[str], now: float
    ) -> None:
        wants = uncounted_wants(gang) if others else set()
        for other in others:
            if not other.unbound.keys().isdisjoint(displaced) or wants & uncounted_wants(other):
                reason = "kube-scheduler had not placed all of it when another gang needed its turn"
                self._turns.fail(other, reason, now)

    def _as_nominated(self, short: Shortfall) -> Seating | None:
        """Each member where room was made for it, which a fresh plan might not find."""
        gang, ledger, plan = short.gang, self._ledger, Seating(complete=True)
        nominated = gang.nominees.keys() & ledger.in_state(State.NOMINATED).keys()
        pods = [pod for pod in short.waiting if pod.uid in nominated]
        if not pods or short.needs - Counter(gang.members[pod.uid].name for pod in pods):
            return None
        with ledger.what_if() as trial:
            for pod in pods:
                node, closes = gang.nominees[pod.uid].node, gang.nominees[pod.uid].closes_node
                ledger.drop(pod.uid)
                if not ledger.placer.node(node).hosts(pod.demand):
                    return None
                it = self._books.fitter.grant(pod, node, State.HELD, closes_node=closes)
                if isinstance(it, Refusal):
                    return None
                plan.nodes[pod], plan.placements[pod] = node, it
            self._kept.lift(gang)
            trial.commit()
        return plan

    def _plan(
        self, short: Shortfall, barred: set[str], now: float, budget: SearchBudget
    ) -> Seating:
        """In free room, and else also in that of the pods and turns that are behind it in line."""
        ledger, pods, gang = self._ledger, self._books.pods, short.gang
        yielding = self._yielding_to(gang, now)
        held = {
            pod.uid: ledger.in_state(State.HELD)[pod.uid]
            for other in yielding
            for pod in self._turns.active[other].placements
        }
        may_displace = short.is_part_bound or not doubt_of(gang, now)
        contender = Contender(self._books, short.needed)
        behind = {
            uid: it
            for uid, it in ledger.in_state(State.NOMINATED).items()
            if may_displace
            if uid not in gang.nominees and self._goes_before(short, contender, pods[uid], it)
        }
        for lifted in [{}, *filter(None, [held, behind and held | behind])]:
            with ledger.what_if() as trial:
                self._kept.lift(gang)
                for uid in (*lifted, *(slices_kept_for(self._books, gang) if short.needs else ())):
                    ledger.drop(uid)
                task = Task.of(short, barred | ledger.closed_nodes())
                if not (plan := self._planner.plan(task, budget)).complete:
                    continue
                displaced = self._put_back(lifted, plan)
                trial.commit()
            self._end_turns_in_the_way(gang, yielding, displaced, now)
            for uid in filter(behind.__contains__, displaced):
                self._waitlist.withdraw(pods[uid], now)
            break
        return plan

    def _put_back(self, lifted: Mapping[str, Promise], plan: Seating) -> list[str]:
        """Returns those whose node or team's max the plan may have needed."""
        teams, nodes, displaced = self._books.teams, set(plan.nodes.values()), []
        ours = {teams.of(pod.spec): pod.spec for pod in plan.nodes}.values()
        for uid, nomination in lifted.items():
            if nomination.node in nodes or any(teams.share_a_limit(it, nomination) for it in ours):
                displaced.append(uid)
            else:
                self._ledger.put(uid, nomination)
        return displaced

    def _goes_before(
        self, short: Shortfall, contender: Contender, other: PendingPod, nomination: Promise
    ) -> bool:
        lead, teams = short.waiting[0], self._books.teams
        ours, theirs = teams.of(lead.spec), teams.of(nomination)
        if ours and theirs and ours is not theirs and not nomination.preempted:
            gpus = self._ledger.placer.node(nomination.node).gpus
            one, other_one = (
                self._books.places.of_one(it, Total.STAYING, gpus) for it in (ours, theirs)
            )
            return one < other_one or short.is_part_bound
        older = short.is_part_bound or lead.rank < other.rank
        return contender.outranks(nomination, older=older)


def _short_since(short: Shortfall, now: float) -> float:
    """By its pods alone, as a new leader has to tell."""
    waits = [now if it.short_since is None else it.short_since for it in short.waiting]
    complete = sorted(waits)[: short.needs.total() or 1][-1]
    return min(max([complete, *(it.started for it in short.placed.values())]), now)


def _asked_for(teams: Teams, task: Task) -> Hashable:
    members = Counter(
        (teams.payer_of(it), it.demand, it.rules, member and (member.apart, member.levels))
        for it, member in ((pod.spec, pod.spec.membership) for pod in task.pods)
    )
    # Joined gangs are each their own kind.
    needs = task.needs.total() if len(task.needs) == 1 else frozenset(task.needs.items())
    return frozenset(members.items()), needs, task.topology_key
