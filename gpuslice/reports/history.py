"""Which pods were evicted, when, by which rule and for whom."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from http import HTTPStatus

from msgspec.structs import replace

from gpuslice.domain.cause import sentence_of
from gpuslice.domain.errors import UserError
from gpuslice.domain.reasons import Reason
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.history import NAME, Records, read_records
from gpuslice.kube.history_records import KEEP, Record
from gpuslice.reports.base import Report

_MAX_SKIPPED_NAMED = 10
# So many namespaces are read for the names of claimants.
_MAX_JOINED = 100


class Eviction(Report, kw_only=True):
    time: str
    namespace: str
    name: str
    uid: str
    node: str
    team: str
    controller: str
    reason: Reason
    for_pod: str
    for_gang: str
    for_team: str
    for_namespace: str
    to_node: str
    detail: str
    # As in the pod's Event.
    message: str


@dataclass(frozen=True)
class History:
    # Oldest first.
    evictions: list[Eviction]
    # Sentences about what is not among them.
    notes: list[str]


class ForbiddenError(UserError):
    """The user may not read that history."""


async def read_history(api: Api, namespace: str | None) -> History:
    """Of one namespace, or of all."""
    records = await _read(api, namespace)
    return _history(records, f"in namespace {namespace}" if namespace else "in any namespace")


async def history_of_pod(api: Api, namespace: str | None, name: str, within: str = "") -> History:
    """The pod's own eviction, and those that made room for it, which may be in any namespace.

    With no `namespace`, of every pod of that name. `within` is the only namespace to look in.
    """
    if not is_name(name) or (namespace is not None and not is_name(namespace)):
        raise UserError("a pod is given as NAME or NAMESPACE/NAME")
    notes = []
    try:
        records = await _read(api, within or None)
    except ForbiddenError:
        if within or namespace is None:
            raise
        records = await _read(api, namespace)
        notes.append(f"Only namespace {namespace} was searched, as you may not read them all.")

    def concerns(own: str, record: Record) -> bool:
        theirs, _, claimant = record.for_pod.partition("/")
        pods = ((own, record.victim.name), (theirs, claimant))
        return any(it == name and namespace in (None, where) for where, it in pods)

    wanted = {key: it for key, it in records.items() if isinstance(it, str) or concerns(key[0], it)}
    history = _history(wanted, f"of or for pod {f'{namespace}/' if namespace else ''}{name}")
    return History(history.evictions, history.notes + notes)


async def last_eviction(api: Api, namespace: str, name: str) -> Eviction | None:
    """Of a pod of this name. None also for a user who may not read the history."""
    try:
        evictions = (await read_history(api, namespace)).evictions
    except ForbiddenError:
        return None
    return next((it for it in reversed(evictions) if it.name == name), None)


async def _read(api: Api, namespace: str | None) -> Records:
    """With the claimants of other namespaces named, where the user may read those too."""
    own = await _read_stored(api, namespace)
    others = {it.for_namespace for it in own.values() if isinstance(it, Record) and it.claim}
    every = dict(own)
    for other in sorted(filter(is_name, others))[:_MAX_JOINED] if namespace else ():
        with suppress(ForbiddenError):
            every |= await _read_stored(api, other)

    def joined(record: Record) -> Record:
        claim = every.get((record.for_namespace, record.claim))
        if not isinstance(claim, Record):
            return record
        return replace(record, for_pod=claim.for_pod, for_gang=claim.for_gang, for_namespace="")

    return {
        key: it if isinstance(it, str) else joined(it)
        for key, it in own.items()
        if isinstance(it, str) or not it.is_claim
    }


async def _read_stored(api: Api, namespace: str | None) -> Records:
    try:
        return await read_records(api, namespace)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        if namespace is None:
            need = "every namespace, which takes the right to list ConfigMaps; choose one with -n"
        else:
            need = f"namespace {namespace}, which takes the right to get its ConfigMap {NAME}"
        raise ForbiddenError(f"you may not read the history of {need}") from None


def _history(records: Records, scope: str) -> History:
    readable = [(key[0], it) for key, it in records.items() if isinstance(it, Record)]
    readable.sort(key=lambda each: (each[1].time, each[0], each[1].victim.name))
    skipped = [
        f"Skipped record {key} of namespace {namespace}: {why}."
        for (namespace, key), why in sorted(records.items(), key=lambda each: each[0])
        if isinstance(why, str)
    ]
    notes = [] if readable else [f"No eviction {scope} is on record for the last {KEEP.days} days."]
    notes += skipped[:_MAX_SKIPPED_NAMED]
    if rest := skipped[_MAX_SKIPPED_NAMED:]:
        notes.append(f"Skipped {len(rest):,} more that cannot be read.")
    return History([_eviction(*each) for each in readable], notes)


def _eviction(namespace: str, record: Record) -> Eviction:
    victim = record.victim
    return Eviction(
        time=record.time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        namespace=namespace,
        name=victim.name,
        uid=victim.uid,
        node=victim.node,
        team=victim.team,
        controller=victim.controller,
        reason=record.reason,
        for_pod=record.for_pod,
        for_gang=record.for_gang,
        for_team=record.for_team,
        for_namespace=record.for_namespace,
        to_node=record.to_node,
        detail=record.detail,
        message=sentence_of(record.cause),
    )
