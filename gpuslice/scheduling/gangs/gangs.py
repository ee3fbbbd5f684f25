"""The scheduler's gangs, assembled. Members come and go here."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from gpuslice.domain.gang import Holdup, Membership, PodGroup, Wait
from gpuslice.domain.gang_terms import Owner
from gpuslice.domain.gang_unit import OwnerKey
from gpuslice.domain.refusal import Cause, Refusal
from gpuslice.scheduling.actions import Action
from gpuslice.scheduling.gangs.kept import KeptRoom
from gpuslice.scheduling.gangs.line import Line
from gpuslice.scheduling.gangs.planner import GangPlanner
from gpuslice.scheduling.gangs.turns import Turns
from gpuslice.scheduling.placing.waitlist import Waitlist
from gpuslice.scheduling.pods import PendingPod
from gpuslice.scheduling.state.books import Books
from gpuslice.scheduling.state.roster import Gang


class Gangs:
    def __init__(self, books: Books, waitlist: Waitlist) -> None:
        self.roster = books.roster
        self.planner = GangPlanner(books)
        self.turns = Turns(books, self.planner)
        self.kept = KeptRoom(books)
        self.line = Line(books, waitlist, self.planner, self.turns, self.kept)
        self._pods = books.pods

    def set_member(
        self, uid: str, membership: Membership | None, now: float, terms: str | None = None
    ) -> None:
        """After any change to the pod. None takes it out of its gang."""
        gang, membership = self.roster.gang_of(uid), membership and self.roster.resolve(membership)
        if gang and gang.members[uid] != membership:
            self._leave(gang, uid)
        elif gang and uid not in self._pods and (pod := gang.unbound.get(uid)):
            self.turns.bound_by_another(gang, pod, now)
            if uid in gang.nominees:
                self.kept.drop_nominations(gang)
        if membership:
            self.roster.join(uid, membership, self._pods.get(uid), terms)

    def set_pod_group(self, api_group: str, name: str, group: PodGroup | str | None) -> None:
        self._rejoin(self.roster.set_pod_group(api_group, name, group))

    def set_owner(self, key: OwnerKey, owner: Owner | str | None) -> None:
        self._rejoin(self.roster.set_owner(key, owner))

    def edited(self, pod: PendingPod) -> None:
        if gang := self.roster.gang_of(pod.uid):
            self.turns.end(gang, f"{pod.spec.name} was edited")
            self.kept.drop_nominations(gang)
            self.roster.changed(gang)

    def filter(
        self, gang: Gang, pod: PendingPod, nodes: Sequence[str], sampled: bool, now: float
    ) -> tuple[list[str], dict[Refusal, list[str]]]:
        if node := self.turns.filter(gang, pod, nodes, sampled, now):
            return [node], {}
        return [], {Refusal(Cause.GANG, detail=str(gang.holdup or Holdup(Wait.TURN))): list(nodes)}

    def tick(
        self, now: float, is_provisioning: Callable[[PendingPod], bool], *, leading: bool
    ) -> list[Action]:
        self.kept.expire(now, leading=leading)
        for gang in () if leading else list(self.turns.active):
            self.turns.end(gang, "this extender no longer leads")
        self.turns.tick(now, is_provisioning)
        actions, self.turns.actions = self.turns.actions, []
        return actions

    def _rejoin(self, uids: Iterable[str]) -> None:
        for uid in uids:
            if gang := self.roster.gang_of(uid):
                membership, terms = (
                    self.roster.resolve(gang.members[uid]),
                    gang.run.holders.get(uid),
                )
                self._leave(gang, uid)
                if pod := self._pods.get(uid):
                    pod.spec = replace(pod.spec, membership=membership)
                self.roster.join(uid, membership, pod, terms)

    def _leave(self, gang: Gang, uid: str) -> None:
        turn, pod = self.turns.active.get(gang), gang.unbound.get(uid)
        if turn and (pod is None or pod in turn.placements):
            self.turns.end(gang, "a member has left the gang")
        self.kept.member_leaves(gang, uid)
        self.roster.leave(uid)
