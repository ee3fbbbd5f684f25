"""A random tree above the teams, with weights, users' caps and guests, and its rules."""

from msgspec.structs import replace

from gpuslice.domain import names
from tests.histories.tenants import NO_QUOTA
from tests.scheduling.play import branch, quota

GUESTS, USERS = NO_QUOTA[0], ("ann", "bob", "")


def percent_of(pods):
    return sum(pod.percent for pod in pods)


class Tree:
    def __init__(self, cluster, rng, *, flat):
        self._cluster, self._rng, self._flat = cluster, rng, flat
        mins, cards = cluster.mins, cluster.cards
        self.parents = {} if flat else {it: rng.choice(["", "one", "one", "two"]) for it in mins}
        self.mins, self.maxes = dict(mins), dict(cluster.maxes)
        for name in sorted({*self.parents.values()} - {""}):
            below = sum(n for it, n in mins.items() if self.parents[it] == name)
            self.mins[name] = below + rng.choice([0, 0, 100])
            self.maxes[name] = self.mins[name] + 100 * rng.randint(0, cards)
        self.weights = {it: None if flat else rng.choice([None, 0, 1, 3]) for it in self.mins}
        self.user_maxes = {it: 200 for it in self.mins if not flat and rng.random() < 0.2}

    def quotas(self):
        for name, least in self.mins.items():
            fields = {"weight": self.weights[name], "parent": self.parents.get(name, "")}
            if name in self.user_maxes:
                fields |= {"user_label": "user", "user_max": quota("", most=200).max}
            if name not in self._cluster.mins:
                yield branch(name, least, self.maxes[name], **fields)
                continue
            team = quota(name, least, self.maxes[name], self._cluster.min_runtimes[name], **fields)
            yield replace(team, nameable=True, open_to=frozenset([GUESTS]))

    def label(self, workload):
        if not self._flat:
            workload.labels["user"] = self._rng.choice(USERS)
            if workload.namespace == GUESTS and self._cluster.mins and self._rng.random() < 0.7:
                workload.labels[names.TEAM_LABELS[0]] = self._rng.choice(list(self._cluster.mins))
            workload.__post_init__()

    def quota_of(self, workload):
        name = workload.labels.get(names.TEAM_LABELS[0], workload.namespace)
        return name if name in self._cluster.mins else ""

    def line(self, team):
        return [team, *filter(None, [self.parents.get(team)])]

    def below(self, name, pods):
        team = self._cluster.referee.team
        return [it for it in pods if name in self.line(team(it.workload))]

    def are_within_maxes(self, workload, pods):
        for name in filter(None, self.line(self.quota_of(workload))):
            held, user = self.below(name, pods), workload.labels.get("user")
            own = percent_of(it for it in held if it.workload.labels.get("user") == user)
            if percent_of(held) > self.maxes[name] or own > self.user_maxes.get(name, own):
                return False
        return True

    def assert_has_less_for_its_weight(self, ours, theirs, running):
        """At the level where the two teams part."""
        one, other = (self.line(it)[::-1] for it in (ours, theirs))
        pair = next(pair for pair in zip(one, other, strict=False) if pair[0] != pair[1])
        borrowed = [percent_of(self.below(it, running)) - self.mins.get(it, 0) for it in pair]
        stated = [self.weights.get(it) for it in pair]
        weights = [
            self.mins.get(it, 0) if n is None else 100 * n
            for it, n in zip(pair, stated, strict=True)
        ]
        assert borrowed[1] > 0
        assert borrowed[0] / (weights[0] or 1e-6) < borrowed[1] / (weights[1] or 1e-6)
