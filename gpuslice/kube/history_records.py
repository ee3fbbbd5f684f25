"""The stored form of an eviction, and which records a namespace keeps."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Annotated

import msgspec

from gpuslice.domain.cause import Cause
from gpuslice.domain.reasons import Reason
from gpuslice.kube.objects import Fields, Pod

VERSION = 1
KEEP = timedelta(days=30)
MAX_RECORDS = 1000
# A ConfigMap holds 1 MiB. The rest is for writers that have not seen each other's records.
MAX_BYTES = 768 << 10
_MAX_RECORD_BYTES = 8 << 10
_MAX_TEXT = 400
# A record from further ahead would never expire.
_CLOCK_SKEW = timedelta(days=1)


class Victim(Fields, kw_only=True):
    name: str
    uid: str
    node: str = ""
    team: str = ""
    # KIND/NAME.
    controller: str = ""
    controller_uid: str = ""


class _Versioned(Fields):
    version: int


class Record(_Versioned, kw_only=True, omit_defaults=True):
    """With an empty victim it is a claim: the names that another namespace's record leaves out."""

    time: Annotated[datetime, msgspec.Meta(tz=True)]
    victim: Victim
    reason: Reason
    for_pod: str = ""
    for_gang: str = ""
    for_team: str = ""
    for_namespace: str = ""
    to_node: str = ""
    detail: str = ""
    # The key of the claim, in `for_namespace`.
    claim: str = ""

    @property
    def is_claim(self) -> bool:
        return not self.victim.name

    @property
    def cause(self) -> Cause:
        return Cause(
            reason=self.reason,
            team=self.victim.team,
            for_pod=self.for_pod,
            for_gang=self.for_gang,
            for_team=self.for_team,
            for_namespace=self.for_namespace,
            to_node=self.to_node,
            detail=self.detail,
        )

    def has_expired(self, now: datetime) -> bool:
        return self.time < now - KEEP


def claim_of(cause: Cause, now: datetime) -> Record:
    return Record(
        version=VERSION,
        time=now,
        victim=Victim(name="", uid=""),
        reason=cause.reason,
        for_pod=cause.for_pod,
        for_gang=cause.for_gang[:_MAX_TEXT],
    )


def record_of(pod: Pod, cause: Cause, now: datetime, claim: str = "") -> Record:
    """It names no pod or gang of another namespace."""
    cause = cause.as_seen_from([pod.metadata.namespace])
    owner = next((it for it in pod.metadata.owner_references if it.controller), None)
    victim = Victim(
        name=pod.metadata.name,
        uid=pod.metadata.uid,
        node=pod.spec.node_name,
        team=cause.team,
        controller=f"{owner.kind}/{owner.name}"[:_MAX_TEXT] if owner else "",
        controller_uid=owner.uid[:_MAX_TEXT] if owner else "",
    )
    return Record(
        version=VERSION,
        time=now,
        victim=victim,
        reason=cause.reason,
        for_pod=cause.for_pod,
        for_gang=cause.for_gang[:_MAX_TEXT],
        for_team=cause.for_team,
        for_namespace=cause.for_namespace,
        to_node=cause.to_node,
        detail=cause.detail[:_MAX_TEXT],
        claim=claim if cause.for_namespace else "",
    )


def decode_record(text: str, now: datetime) -> Record | str:
    """Text says why it cannot be read."""
    if len(text) > _MAX_RECORD_BYTES:
        return "it is too long"
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            return f"its format version is {version}, not {VERSION}"
        record = msgspec.json.decode(text, type=Record)
    except (msgspec.DecodeError, RecursionError) as error:
        return str(error)[:200]
    return "its time is in the future" if record.time > now + _CLOCK_SKEW else record


def changes_to_add(
    stored: Mapping[str, str], new: Mapping[str, Record], now: datetime
) -> dict[str, str | None]:
    """A merge patch of a ConfigMap's data.

    For lack of room the unreadable go, then the claims, then the oldest.
    """
    read = {key: decode_record(text, now) for key, text in stored.items() if key not in new}
    dated = [
        (not it.is_claim, it.time, key)
        for key, it in read.items()
        if isinstance(it, Record) and not it.has_expired(now)
    ]
    added = {key: msgspec.json.encode(record).decode() for key, record in new.items()}
    texts = {**stored, **added}
    by_worth = [
        *added,
        *(key for *_, key in sorted(dated, reverse=True)),
        *(key for key, it in read.items() if isinstance(it, str)),
    ]
    kept, size = set(), 0
    for key in by_worth[:MAX_RECORDS]:
        size += len(key) + len(texts[key].encode())
        if size > MAX_BYTES:
            break
        kept.add(key)
    return {key: None for key in stored if key not in kept} | {
        key: text for key, text in added.items() if key in kept
    }
