"""What the reporter remembers between readings, and what it is to explain and write next."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice

import msgspec
from msgspec.structs import replace

from gpuslice.kube.api import Api
from gpuslice.reports.explain.subjects import explain_unbound
from gpuslice.reports.own.stored import NamespaceReport, Told
from gpuslice.reports.own.survey import Survey
from gpuslice.reports.own.tally import Tally
from gpuslice.reports.own.waits import RecentWait, Waits
from gpuslice.reports.usage.metering import SliceUse

# Kinds of pod, in each namespace.
MOST_EXPLAINED = 200
# A report that has not changed is written this often, to show that it still holds.
RENEW_SECONDS = 120
# One that has changed waits this long after the last write, unless a new pod is explained in it.
SPACING_SECONDS = 10
# How far such a report moves up. It is a bound, so that the others get their turn too.
_HEAD_START_SECONDS = 60


@dataclass
class _File:
    """Of one namespace."""

    tally: Tally = field(default_factory=Tally)
    slices: list[SliceUse] | None = None
    told: dict[Hashable, Told] = field(default_factory=dict)
    # By kind, the UID of its first pod.
    firsts: dict[Hashable, str] = field(default_factory=dict)
    tried_at: dict[Hashable, float] = field(default_factory=dict)
    # The pods that have an explanation: now, and in what was last written.
    explained: set[str] = field(default_factory=set)
    published: set[str] = field(default_factory=set)
    digest: bytes = b""
    written_at: float = 0
    checked_at: float = 0


class Desk:
    def __init__(self) -> None:
        self.waits = Waits()
        self._recent: list[RecentWait] = []
        self._files = defaultdict[str, _File](_File)

    def restore(self, namespace: str, tally: Tally) -> None:
        self._files[namespace].tally = tally

    def take(self, survey: Survey) -> None:
        self._recent = self.waits.recent(survey.at)
        for namespace in survey.namespaces | self._files.keys():
            file, slices = self._files[namespace], survey.slices.get(namespace, [])
            # After a restart, the pods that run are taken to have run meanwhile.
            held = (slices if file.tally.until else []) if file.slices is None else file.slices
            file.tally.add(held, slices, survey.at, survey.card_bytes)
            file.slices, kinds = slices, survey.groups.get(namespace, {})
            # A pod whose kind has changed keeps its last explanation until it has a new one.
            last = {uid: file.told[kind] for kind, uid in file.firsts.items() if kind in file.told}
            file.firsts = {kind: it.first.metadata.uid for kind, it in kinds.items()}
            kept = ((it, file.told.get(it) or last.get(uid)) for it, uid in file.firsts.items())
            file.told = {kind: told for kind, told in kept if told}
            file.tried_at = {kind: it for kind, it in file.tried_at.items() if kind in kinds}

    def to_explain(self, survey: Survey) -> list[tuple[str, Hashable]]:
        """What has waited longest for it comes first, and the namespaces take turns."""
        due = [
            (self._files[namespace].tried_at.get(kind, 0), rank, namespace, kind)
            for namespace, groups in survey.groups.items()
            for rank, kind in enumerate(islice(groups, MOST_EXPLAINED))
        ]
        return [it[2:] for it in sorted(due, key=lambda it: it[:2])]

    async def explain(self, api: Api, survey: Survey, namespace: str, kind: Hashable) -> None:
        file, pod = self._files[namespace], survey.groups[namespace][kind].first
        file.tried_at[kind] = survey.at
        with survey.dry_run.what_if():
            told = await explain_unbound(api, survey.dry_run, pod)
        file.told[kind] = Told.of(survey.sight(namespace).explanation(told), survey.at)

    def to_write(self, survey: Survey) -> list[str]:
        """The namespaces whose reports are worth comparing, the most urgent first."""
        due = {}
        for namespace, file in self._files.items():
            groups = survey.groups.get(namespace, {})
            file.explained = {uid for kind in file.told for uid in groups[kind].places}
            if not file.explained <= file.published:
                due[namespace] = file.checked_at - _HEAD_START_SECONDS
            elif survey.at - file.written_at >= SPACING_SECONDS:
                due[namespace] = file.checked_at
        return sorted(due, key=lambda it: (due[it], it))

    def is_spent(self, survey: Survey, namespace: str) -> bool:
        """Whether its report has nothing left to tell."""
        return not (namespace in survey.namespaces or self._files[namespace].tally.hours)

    def forget(self, namespace: str) -> None:
        del self._files[namespace]

    def news(self, survey: Survey, namespace: str) -> NamespaceReport | None:
        """Its report, if that is to be written. It counts as written from here on."""
        file = self._files[namespace]
        report = survey.report(namespace, file.told, self._recent, file.tally)
        digest, file.checked_at = _digest(report), survey.at
        if digest == file.digest and survey.at - file.written_at < RENEW_SECONDS:
            return None
        file.digest, file.written_at, file.published = digest, survey.at, file.explained
        return report

    def not_written(self, namespace: str) -> None:
        self._files[namespace].digest = b""

    def namespace_gone(self, namespace: str) -> None:
        """A later one of its name must not inherit its hours."""
        self._files[namespace].tally = Tally()


def _digest(report: NamespaceReport) -> bytes:
    """Without what changes with time alone."""
    waiting = [replace(it, told=it.told and replace(it.told, at=0)) for it in report.waiting]
    timeless = replace(report, at=0, waiting=waiting, recent_waits=[], tally=Tally())
    return hashlib.blake2b(msgspec.json.encode(timeless), digest_size=16).digest()
