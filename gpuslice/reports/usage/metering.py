"""What every slice uses now, beside what it was granted. It comes from the agents themselves."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from math import isfinite

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpuslice.domain.allocation import RecordError
from gpuslice.domain.holding import IDLE_SECONDS, gpus_in, held_shares
from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.quantity import MI
from gpuslice.domain.steps import Steps, finish
from gpuslice.kube.agents import Agents
from gpuslice.kube.api import KubeError
from gpuslice.kube.fit.inquiry import paced
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import allocation_of, headroom_of
from gpuslice.reports.base import Report, naturally
from gpuslice.reports.pacing import Pace
from gpuslice.reports.snapshot import Snapshot

_PREFIX, _METERING = "gpuslice_container_", "gpuslice_agent_metering"
_UNTRACED = "gpuslice_gpu_memory_untraced_bytes"
# In percent of a card. A slice that is held to its grant is measured a little above and below it.
_CORE_NOISE = 5
# Namespace, pod, container and card.
_Key = tuple[str, ...]
_Values = dict[str, float]


class SliceUse(Report, kw_only=True):
    """One container's part of one card. None means unknown, never zero."""

    namespace: str
    pod: str
    container: str
    node: str
    uuid: str
    # None for a card that the Device no longer lists.
    minor: int | None
    model: str
    # The larger of its parts of the card's compute and memory.
    granted_gpus: float
    granted_core: int
    granted_memory_bytes: int
    # None if it may use no more than it was granted.
    limit_memory_bytes: int | None = None
    used_core: int | None
    used_memory_bytes: int | None
    # How long it has done no compute, and whether that is long enough to count.
    idle_seconds: int | None
    idle: bool | None
    # Of its pod. One that is `offered` is past its idle timeout, and so counts as idle.
    opportunistic: bool = False
    offered: bool = False
    # It uses clearly more compute than it was granted. A slice with no grant of that never does.
    over_core: bool = False


class UnreadNode(Report, kw_only=True):
    name: str
    reason: str


class UntracedCard(Report, kw_only=True):
    """Memory in use that no process accounts for, so that no slice's use includes it."""

    node: str
    uuid: str
    minor: int
    memory_bytes: int


class Metering(Report, kw_only=True):
    slices: list[SliceUse]
    # Their slices are listed too, with unknown use.
    unread_nodes: list[UnreadNode]
    untraced_cards: list[UntracedCard] = []
    # Their agents cannot be asked either, but each one's Device has a current record of use.
    recorded_nodes: list[UnreadNode] = []


async def read_metering(
    agents: Agents,
    snapshot: Snapshot,
    *,
    nodes: Collection[str] | None = None,
    idle_after: float = IDLE_SECONDS,
    pace: Pace = paced,
) -> Metering:
    """Ask the agent of each GPU node, or of `nodes`, what its slices use.

    It takes at most 30 s, and a node that cannot be read raises nothing. The user needs the rights
    of the chart's Role gpuslice-use-reader.
    """
    names = snapshot.devices if nodes is None else nodes
    with_cards = sorted((name for name in names if snapshot.state(name).gpus), key=naturally)
    answers = await agents.read(snapshot.pods.values(), with_cards)
    return await pace(_metering(snapshot, answers, idle_after))


def metering_of(
    snapshot: Snapshot, answers: Mapping[str, str | KubeError], idle_after: float = IDLE_SECONDS
) -> Metering:
    """`answers` has, by node, the text of its agent's /metrics or why there is none."""
    return finish(_metering(snapshot, answers, idle_after))


def _metering(
    snapshot: Snapshot, answers: Mapping[str, str | KubeError], idle_after: float
) -> Steps[Metering]:
    slices, unread, untraced, recorded = [], list[UnreadNode](), [], list[UnreadNode]()
    for node, answer in answers.items():
        yield
        parsed = str(answer) if isinstance(answer, KubeError) else _parse(answer)
        if isinstance(parsed, str):
            stored = dict(_recorded(snapshot, node))
            (recorded if stored else unread).append(UnreadNode(name=node, reason=parsed))
            parsed = stored, {}
        measured, by_card = parsed
        cards = {gpu.uuid: gpu for gpu in snapshot.state(node).gpus}
        untraced += [
            UntracedCard(node=node, uuid=uuid, minor=cards[uuid].minor, memory_bytes=size)
            for uuid, size in by_card.items()
            if size > 0 and uuid in cards
        ]
        pods = [snapshot.pods[uid] for uid in snapshot.view.footprints_on(node)]
        uids = {(it.metadata.namespace, it.metadata.name): it.metadata.uid for it in pods}
        for key, share in _held(pods, measured):
            values = measured.get(key, {})
            # Not an init container that has ended and needed no more than the others.
            if share.core or share.memory_bytes or share.slots or values.get("memory_used_bytes"):
                use = _use(node, key, cards.get(key[3]), share, values, idle_after)
                uid = uids[key[0], key[1]]
                slices.append(_with_limit(_with_standing(use, snapshot, uid), snapshot, uid))
    slices.sort(key=lambda it: (it.namespace, it.pod, it.container, it.uuid))
    return Metering(
        slices=slices, unread_nodes=unread, untraced_cards=untraced, recorded_nodes=recorded
    )


def _recorded(snapshot: Snapshot, node: str) -> Iterator[tuple[_Key, _Values]]:
    there = snapshot.view.promises_on(node)
    for uid, use in snapshot.view.measured_on(node).items():
        with suppress(RecordError):
            for grant in allocation_of(pod := snapshot.pods[uid]).grants if uid in there else ():
                amounts = zip(grant.slices, use.slices.get(grant.container, ()), strict=False)
                for piece, (core, mebibytes) in amounts:
                    key = pod.metadata.namespace, pod.metadata.name, grant.container, piece.uuid
                    values = {"core_used_percent": core, "memory_used_bytes": mebibytes * MI}
                    yield key, {**values, "idle_seconds": use.quiet_seconds}


def _with_standing(use: SliceUse, snapshot: Snapshot, uid: str) -> SliceUse:
    """The agent's answer is newer than its record, so a slice that is at work is not on offer."""
    offered = bool(use.idle_seconds and snapshot.view.idle_seconds(uid, snapshot.now))
    opportunistic = bool(snapshot.view.promises_on(use.node)[uid].marks.spare_core)
    return replace(use, idle=offered or use.idle, opportunistic=opportunistic, offered=offered)


def _with_limit(use: SliceUse, snapshot: Snapshot, uid: str) -> SliceUse:
    gpu = snapshot.view.gpu(use.node, use.uuid)
    more = headroom_of(snapshot.pods[uid], gpu).get(use.container) if gpu else 0
    return replace(use, limit_memory_bytes=use.granted_memory_bytes + more) if more else use


def _parse(text: str) -> tuple[dict[_Key, _Values], dict[str, int]] | str:
    """Each slice's values and each card's untraced memory, or why there are none."""
    if "gpuslice_" not in text:
        return "its agent's answer has none of gpuslice's metrics"
    # The parser is slow, and most lines are of no use here.
    lines = (it for it in text.splitlines() if it.startswith((_PREFIX, _METERING, _UNTRACED)))
    untraced: dict[str, int] = {}
    measured: dict[_Key, _Values] = {}
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            for name, labels, value, *_ in family.samples:
                if name == _METERING and not value:
                    return "its agent has no recent reading of the cards"
                if name == _UNTRACED and isfinite(value):
                    untraced[labels["uuid"]] = int(value)
                if name.startswith(_PREFIX) and isfinite(value):
                    key = tuple(labels[it] for it in ("namespace", "pod", "container", "uuid"))
                    measured.setdefault(key, {})[name.removeprefix(_PREFIX)] = value
    except (ValueError, LookupError):
        return "its agent's metrics are malformed"
    return measured, untraced


def _held(pods: list[Pod], measured: Mapping[_Key, _Values]) -> Iterator[tuple[_Key, Share]]:
    held: dict[_Key, Share] = {}
    for pod in pods:
        with suppress(RecordError):
            for place, share in held_shares(allocation_of(pod).grants).items():
                held[pod.metadata.namespace, pod.metadata.name, *place] = share
    yield from held.items()
    # A share of a card in MPS mode is in no allocation.
    running = {(pod.metadata.namespace, pod.metadata.name) for pod in pods}
    for key, values in measured.items():
        if key not in held and key[:2] in running:
            core, size = values.get("core_granted_percent"), values.get("memory_granted_bytes")
            yield key, Share(int(core or 0), int(size or 0), 1)


def _use(
    node: str, key: _Key, card: Gpu | None, share: Share, values: _Values, idle_after: float
) -> SliceUse:
    core, size, quiet = (
        None if (value := values.get(name)) is None else int(value)
        for name in ("core_used_percent", "memory_used_bytes", "idle_seconds")
    )
    if quiet is None:
        # The agent cannot vouch for a zero: processes that it cannot trace may be this slice's.
        core, size = core or None, size or None
    return SliceUse(
        namespace=key[0],
        pod=key[1],
        container=key[2],
        node=node,
        uuid=key[3],
        minor=card.minor if card else None,
        model=card.model if card else "",
        granted_gpus=round(gpus_in(share, card.memory_bytes if card else 0), 4),
        granted_core=share.core,
        granted_memory_bytes=share.memory_bytes,
        used_core=core,
        used_memory_bytes=size,
        idle_seconds=quiet,
        idle=None if quiet is None else quiet >= idle_after,
        over_core=bool(share.core and core and core > share.core + _CORE_NOISE),
    )
