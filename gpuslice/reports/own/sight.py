"""Reports without the pods of other namespaces.

Nodes, cards, amounts and counts are no secret. Sentences name a pod, a gang or a PodGroup as
NAMESPACE/NAME, and that is how they are found here.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from gpuslice.domain.cause import Cause, sentence_of
from gpuslice.reports.explain.explanation import Explanation
from gpuslice.reports.history import Eviction
from gpuslice.reports.snapshot import Snapshot
from gpuslice.reports.status.cards import CardUse, NodeUse, PodUse, Usage
from gpuslice.reports.status.teams import TeamUse, teams_open_to
from gpuslice.reports.usage.metering import Metering, UnreadNode

# The name of the one entry for all that other namespaces have of a card.
OTHERS = "other namespaces"

# Not a resource such as nvidia.com/gpu, a path, or kube-scheduler's "0/3 nodes".
_KEY = re.compile(
    r"(?<![\w./-])(?!\d+/\d+ nodes)(?P<namespace>[a-z0-9-]+)/\w(?:[\w.#/-]*\w)?"
    r"(?: \(terminating\))?"
)
_HIDDEN = "\0"
_REWORDINGS = [
    (re.compile(pattern, re.DOTALL), words)
    for pattern, words in (
        # What follows its name quotes its annotations.
        (rf"([Pp]od {_HIDDEN}): .*", r"\1"),
        (rf"container \S+ of (?=pod {_HIDDEN})", "a container of "),
        (rf"(stand-in) {_HIDDEN}", r"\1"),
        (rf"(is installed) \(\w+ {_HIDDEN}\)", r"\1"),
        (rf"(?:the )?(waiting pod|pod|gang|PodGroup) {_HIDDEN}", r"a \1 of another namespace"),
        (r"Namespaces (that are exempt from quotas give nothing back): .*", r"Namespaces \1."),
    )
]
_RUN = re.compile(rf"{_HIDDEN}(?:(?:, | and ){_HIDDEN})*")


@dataclass(frozen=True)
class Sight:
    namespaces: frozenset[str]
    # All that a sentence could name, so that a taint such as pool/gpu is not taken for a pod.
    known: frozenset[str] = frozenset()
    # Those that its pods may be charged to, and those above them.
    teams: frozenset[str] = frozenset()

    @classmethod
    def of(cls, snapshot: Snapshot, namespaces: Iterable[str]) -> Self:
        own, quotas = frozenset(namespaces), [it.quota for it in snapshot.view.teams()]
        teams = frozenset(team for it in own for team in teams_open_to(it, quotas))
        return cls(own, snapshot.namespaces, teams)

    def sees(self, namespace: str) -> bool:
        return namespace in self.namespaces

    def text(self, sentence: str) -> str:
        sentence = _KEY.sub(self._hide, sentence.replace(_HIDDEN, ""))
        for pattern, words in _REWORDINGS:
            sentence = pattern.sub(words, sentence)
        return _RUN.sub(lambda run: _others(run[0].count(_HIDDEN)), sentence)

    def explanation(self, told: Explanation) -> Explanation:
        """Of a pod that it sees."""
        said = (told.summary, *told.advice)
        if any(self._names_another(it.partition("ts gang ")[2].partition(": ")[0]) for it in said):
            # The rest may tell of any member.
            summary = "waits with its gang, which is joined to one of another namespace"
            advice = ["Ask someone who may see both namespaces to run gpuslice explain."]
            return Explanation(
                subject=told.subject, verdict=told.verdict, summary=summary, advice=advice
            )
        own = [it for it in told.evicts if self.sees(it.partition("/")[0])]
        hidden = len(told.evicts) - len(own)
        return replace(
            told,
            summary=self.text(told.summary),
            evicts=own + [_others(hidden)] * bool(hidden),
            warnings=[*map(self.text, told.warnings)],
            obstacles=[replace(it, reason=self.text(it.reason)) for it in told.obstacles],
            advice=[*map(self.text, told.advice)],
        )

    def usage(self, usage: Usage) -> Usage:
        """It keeps every card that it is given."""
        reservations = [
            replace(it, pod=self._key(it.pod), waits_for=sorted(map(self._key, it.waits_for)))
            for it in usage.reservations
        ]
        return replace(
            usage,
            nodes=[*map(self._node, usage.nodes)],
            teams=[self._team(it) for it in usage.teams if it.name in self.teams],
            reservations=reservations,
            quota_faults=[it for it in usage.quota_faults if self._is_its_quota(it)],
        )

    def metering(self, metering: Metering) -> Metering:
        slices = [it for it in metering.slices if self.sees(it.namespace)]
        nodes, cards = {it.node for it in slices}, {it.uuid for it in slices}

        def own(some: Sequence[UnreadNode]) -> list[UnreadNode]:
            # The reason may name the namespace of a pod that poses as an agent.
            reason = "its agent gave no reading"
            return [replace(it, reason=reason) for it in some if it.name in nodes]

        return replace(
            metering,
            slices=slices,
            unread_nodes=own(metering.unread_nodes),
            recorded_nodes=own(metering.recorded_nodes),
            untraced_cards=[it for it in metering.untraced_cards if it.uuid in cards],
        )

    def evictions(self, evictions: Iterable[Eviction]) -> list[Eviction]:
        """Those of its pods. Of another namespace's claimant, the namespace and the team stay."""
        return [self._eviction(it) for it in evictions if self.sees(it.namespace)]

    def _eviction(self, it: Eviction) -> Eviction:
        cause = Cause(**{name: getattr(it, name) for name in Cause.__struct_fields__})
        cause = cause.as_seen_from(self.namespaces)
        return replace(
            it,
            for_pod=cause.for_pod,
            for_gang=cause.for_gang,
            for_namespace=cause.for_namespace,
            message=sentence_of(cause),
        )

    def _hide(self, key: re.Match[str]) -> str:
        is_quota = key.string.endswith(("Quota ", "Queue "), 0, key.start())
        is_hidden = key["namespace"] in self.known and not self.sees(key["namespace"])
        return _HIDDEN if is_hidden and not is_quota else key[0]

    def _names_another(self, text: str) -> bool:
        return _HIDDEN in _KEY.sub(self._hide, text)

    def _is_its_quota(self, fault: str) -> bool:
        """The sentence begins with the quota's kind and key."""
        return any(fault.partition(" ")[2].startswith(f"{it}/") for it in self.namespaces)

    def _key(self, key: str) -> str:
        return key if self.sees(key.partition("/")[0]) else _others(1)

    def _node(self, node: NodeUse) -> NodeUse:
        return replace(node, fault=self.text(node.fault), cards=[*map(self._card, node.cards)])

    def _card(self, card: CardUse) -> CardUse:
        return replace(
            card,
            closed=card.closed and self.text(card.closed),
            note=card.note and self.text(card.note),
            pods=list(self._pods(card.pods)),
            over_grant=[it for it in card.over_grant if self.sees(it.namespace)],
        )

    def _pods(self, pods: Sequence[PodUse]) -> Iterator[PodUse]:
        yield from (it for it in pods if self.sees(it.namespace))
        if others := [it for it in pods if not self.sees(it.namespace)]:
            core, size = sum(it.core for it in others), sum(it.memory_bytes for it in others)
            yield PodUse(namespace="", name=OTHERS, core=core, memory_bytes=size)

    def _team(self, team: TeamUse) -> TeamUse:
        return replace(team, namespaces=[*filter(self.sees, team.namespaces)])


def _others(count: int) -> str:
    return "a pod of another namespace" if count == 1 else f"{count:,} pods of other namespaces"
