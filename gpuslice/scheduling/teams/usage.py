"""Which team each pod is charged to, and what each team has.

Once any quota exists, the namespaces with none are one team with a min of 0. Their system-critical
pods are in no team, and nor is a namespace that is exempt.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

from gpuslice.domain.footprint import Footprint
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.domain.names import TEAM_LABELS
from gpuslice.domain.sharing.charges import partition_charge
from gpuslice.domain.team_quota import ANY_NAMESPACE, CARDS, Amounts, TeamQuota, Unit, charge
from gpuslice.scheduling.pods import UnboundPod
from gpuslice.scheduling.promise import Promise, State
from gpuslice.scheduling.state.ledger import Ledger
from gpuslice.scheduling.teams.team import THE_REST, Charge, Limit, Team, Total, User

Pod = UnboundPod | Promise


class Teams:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Each comes before those below it. The list is replaced when the tree changes.
        self.all: list[Team] = []
        self.top: list[Team] = []
        self._by_name: dict[str, Team] = {}
        self._by_namespace: dict[str, Team] = {}
        self._rest: Team | None = None
        self._any_nameable = self.any_user_max = False
        self._exempt: frozenset[str] = frozenset()
        # By UID: the name of the team.
        self._charged_to: dict[str, str] = {}
        # Grows whenever a sum changes. Each of these sets then gains the account.
        self.version = 0
        self._relief: set[Team] = set()
        self._followers: list[set[Team]] = [self._relief]

    def fork(self, ledger: Ledger) -> "Teams":
        other, teams = Teams(ledger), dict[Team | None, Team]()
        other._exempt, other._charged_to = self._exempt, self._charged_to.copy()
        for team in self.all:
            teams[team] = team.fork(teams.get(team.parent))
        other._set(list(teams.values()))
        return other

    def __bool__(self) -> bool:
        return bool(self.all)

    def __iter__(self) -> Iterator[Team]:
        self.refresh()
        return iter(self.all)

    def follow(self) -> set[Team]:
        """A set that gains each account whose sums change. The caller empties it."""
        self._followers.append(changed := set[Team]())
        return changed

    def set_quotas(self, quotas: Sequence[TeamQuota]) -> bool:
        """They are a tree in which no two share a name or a namespace. False if none changed."""
        self.refresh()
        below, teams = dict[str, list[TeamQuota]](), list[Team]()
        for quota in [*quotas, THE_REST] if quotas else ():
            below.setdefault(quota.parent, []).append(quota)
        stack: list[tuple[TeamQuota, Team | None]] = [(it, None) for it in below.get("", [])[::-1]]
        while stack:
            quota, parent = stack.pop()
            old = self._by_name.get(quota.name)
            is_kept = old and old.quota == quota and old.parent is parent
            teams.append(team := old if old and is_kept else Team(quota, parent))
            stack += [(it, team) for it in below.get(quota.name, [])[::-1]]
        if not (changed := {*teams} ^ {*self.all}):
            return False
        had_teams = bool(self.all)
        self._post([uid for team in changed for uid in team.charges], charging=False)
        self._set(teams)
        namespaces = {namespace for team in changed for namespace in team.quota.namespaces}
        names = {team.quota.name for team in changed}
        is_all = not had_teams or ANY_NAMESPACE in namespaces
        self._recharge(lambda it: is_all or it.namespace in namespaces or it.marks.team in names)
        return True

    def set_exempt(self, namespace: str, *, exempt: bool) -> bool:
        """False if nothing changed."""
        if changed := exempt != (namespace in self._exempt):
            self._exempt ^= {namespace}
            self._recharge(lambda it: it.namespace == namespace)
        return changed

    # Whose a pod is.

    def of(self, pod: Pod) -> Team | None:
        """Ask again after any change."""
        if (team := self._team_of(pod)) and self._ledger.touched:
            self.refresh()
        return team

    def named(self, name: str) -> Team | None:
        self.refresh()
        return self._by_name.get(name)

    def objection(self, pod: UnboundPod) -> str:
        """Why no team can be charged. It must not run without one, or a typo would lift a max."""
        name, team = pod.marks.team, self._quota_of(pod)
        if name and self._any_nameable and not (team and team.quota.name == name):
            if name in self._by_name:
                return f"team {name} is not open to namespace {pod.namespace}"
            return f"it names team {name[:80]}, which has no quota"
        if team and team.children:
            return f"{team} has teams below it; name one with the label {TEAM_LABELS[0]}"
        return ""

    def users_of(self, team: Team, pod: Pod) -> tuple[str, ...]:
        if not team.capping:
            return ()
        labels = dict(pod.marks.labels)
        return tuple(labels.get(it.quota.user_label, "") for it in team.capping)

    def payer_of(self, pod: Pod) -> Hashable:
        """Equal for the pods of a namespace that have the same limits."""
        team = self._quota_of(pod)
        return pod.namespace, pod.marks.team, self.users_of(team, pod) if team else ()

    def accounts_of(self, pod: Pod) -> tuple[Team, ...]:
        team = self.of(pod)
        return team.accounts(self.users_of(team, pod)) if team else ()

    def share_a_limit(self, one: Pod, other: Pod) -> bool:
        """Whether what one has may count against a limit of the other."""
        ours, theirs = self._quota_of(one), self._quota_of(other)
        shared = {*ours.line} & {*theirs.line} if ours and theirs else ()
        return any(it is ours or it.quota.max or it.quota.user_max for it in shared)

    def are_rivals(self, one: Pod, other: Pod) -> bool:
        """Whether they are in different teams, between which priority counts for nothing."""
        ours, theirs = self._team_of(one), self._team_of(other)
        return bool(ours and theirs and ours is not theirs)

    def protects(self, pod: Pod) -> bool:
        """Whether it is not preemptible. Without a quota, the label does nothing."""
        return pod.marks.protected and self._quota_of(pod) is not None

    def name_of(self, pod: Pod) -> str:
        """Empty unless a quota names its team."""
        team = self._quota_of(pod)
        return team.quota.name if team else ""

    # What it costs.

    def charge_of(self, team: Team, footprint: Footprint) -> Amounts:
        return self._charge(team.charged_in, footprint)

    def cards_in(self, footprint: Footprint) -> float:
        """In percent of a card."""
        return float(self._charge([CARDS], footprint).get(CARDS, 0))

    def cards_of(self, uid: str, promise: Promise) -> float:
        """The same of a pod in the ledger, which is quicker if it has been charged."""
        name = None if uid in self._ledger.touched else self._charged_to.get(uid)
        if name is None:
            return self.cards_in(promise.footprint)
        return float(self._by_name[name].charges[uid].amounts.get(CARDS, 0))

    def has_cards(self, footprint: Footprint) -> bool:
        """Whether it has anything that quotas count."""
        return bool(footprint.shares or self._ledger.rates(footprint.node, footprint.partitions))

    def _charge(self, units: Collection[Unit], footprint: Footprint) -> Amounts:
        shares = [(self._ledger.gpu(footprint.node, card), it) for card, it in footprint.shares]
        cost = charge(units, shares)
        if rates := self._ledger.rates(footprint.node, footprint.partitions):
            more = partition_charge(units, footprint.partitions, rates)
            return cost | {unit: cost.get(unit, 0) + amount for unit, amount in more.items()}
        return cost

    def gpus_of(self, footprint: Footprint) -> list[Gpu]:
        sliced = (self._ledger.gpu(footprint.node, card) for card, _ in footprint.shares)
        rates = self._ledger.rates(footprint.node, footprint.partitions).values()
        return [*filter(None, sliced), *(it.gpu for it in rates)]

    def limits_of(
        self, team: Team, pod: Pod, gpus: Iterable[Gpu] = (), *, confined: bool = False
    ) -> list[Limit]:
        """All that must hold when the pod starts on these cards."""
        inside_min = [Total.PROTECTED] * self.protects(pod) + [Total.CLAIMED] * confined
        return team.limits(self.users_of(team, pod), gpus, inside_min)

    def drawn_on(self, promises: Iterable[Promise], *, confined: bool = False) -> set[Limit]:
        limits = set[Limit]()
        for promise in promises:
            if team := self._team_of(promise):
                cost, gpus = (
                    self.charge_of(team, promise.footprint),
                    self.gpus_of(promise.footprint),
                )
                some = self.limits_of(team, promise, gpus, confined=confined)
                limits.update(it for it in some if it.unit in cost or not it.is_max)
        return limits

    def are_within(self, limits: Iterable[Limit]) -> bool:
        self.refresh()
        return all(limit.holds for limit in limits)

    def take_relieved(self) -> set[Team]:
        """The teams that have less now than when a pod was refused, or one of whose users has."""
        self.refresh()
        relieved = set[Team]()
        while self._relief:
            account = self._relief.pop()
            if any(account.used(*key) < then for key, then in account.refused_at.items()):
                account.refused_at.clear()
                relieved.add(account.team if isinstance(account, User) else account)
            if isinstance(account, User) and not any(account.sums[Total.PROMISED].values()):
                account.team.users.pop(account.quota.name, None)
        return relieved

    def refresh(self) -> None:
        if self._ledger.touched:
            self._post(self._ledger.touched if self.all else (), charging=True)
            self._ledger.touched.clear()

    def _post(self, uids: Collection[str], *, charging: bool) -> None:
        """Take the pods' charges off their accounts, and put on what their promises cost now."""
        # Alike pods have the same amounts. Fractions are slow, so each is added once.
        changes: dict[tuple[Team, int, tuple[Total, ...], tuple[str, ...]], int] = defaultdict(int)
        amounts: dict[int, Amounts] = {}

        def count(team: Team, it: Charge, sign: int) -> None:
            amounts[id(it.amounts)] = it.amounts
            changes[team, id(it.amounts), it.totals, it.users] += sign

        for uid in uids:
            if (name := self._charged_to.pop(uid, None)) is not None:
                count(self._by_name[name], self._by_name[name].charges.pop(uid), -1)
            promise = self._ledger.get(uid) if charging else None
            counts = promise and promise.charged and self.has_cards(promise.footprint)
            if promise and counts and (team := self._team_of(promise)):
                cost, users = self.charge_of(team, promise.footprint), self.users_of(team, promise)
                self._charged_to[uid] = team.quota.name
                team.charges[uid] = Charge(cost, self._totals(promise), users)
                count(team, team.charges[uid], 1)
                for each in team.line if promise.state is State.BOUND else ():
                    each.last_start = max(each.last_start, promise.started)
        for (team, key, totals, users), times in changes.items():
            accounts = team.accounts(users) if times else ()
            for account in accounts:
                account.add(amounts[key], totals, times)
            for changed in self._followers:
                changed.update(accounts)
            self.version += bool(times)

    def _set(self, teams: list[Team]) -> None:
        for number, team in enumerate(teams):
            team.number, team.children = number, []
            if team.parent:
                team.parent.children.append(team)
        self.all, self.top = teams, [team for team in teams if not team.parent]
        self._by_name = {team.quota.name: team for team in teams}
        self._by_namespace = {it: team for team in teams for it in team.quota.namespaces}
        self._rest = self._by_name.get(THE_REST.name)
        self._any_nameable = any(team.quota.nameable for team in teams)
        self.any_user_max = any(team.capping for team in teams)

    def _recharge(self, concerns: Callable[[Promise], bool]) -> None:
        for state in State if self.all else ():
            promises = self._ledger.in_state(state).items()
            self._ledger.touched.update(uid for uid, it in promises if concerns(it))

    def _quota_of(self, pod: Pod) -> Team | None:
        """The team that it names, if that is open to it, or else its namespace's."""
        own, name = self._by_namespace.get(pod.namespace), pod.marks.team
        if name and (named := self._by_name.get(name)) and named.has_quota:
            # To close a team to a namespace keeps only its new pods out.
            was_open = pod.marks.charged and named.quota.nameable
            if was_open or named.quota.is_open_to(pod.namespace, has_team=bool(own)):
                return named
        return own or (None if self._is_outside(pod) else self._by_namespace.get(ANY_NAMESPACE))

    def _is_outside(self, pod: Pod) -> bool:
        return pod.priority >= SYSTEM_CRITICAL or pod.namespace in self._exempt

    def _team_of(self, pod: Pod) -> Team | None:
        if not self.all:
            return None
        return self._quota_of(pod) or (None if self._is_outside(pod) else self._rest)

    def _totals(self, promise: Promise) -> tuple[Total, ...]:
        bound, footprint = promise.state is State.BOUND, promise.footprint
        if promise.marks.spare_core and footprint.shares:  # It counts only against each max.
            return (Total.PROMISED,)
        known = bound and all(self._ledger.gpu(footprint.node, it) for it, _ in footprint.shares)
        counted = {
            Total.PROMISED: True,
            Total.CLAIMED: not promise.reserved,
            Total.PROTECTED: not promise.reserved and self.protects(promise),
            Total.BOUND: bound,
            Total.STAYING: known and promise.leaves_by is None,
        }
        return tuple(filter(counted.__getitem__, counted))
