"""`Usage` as text: each card with a bar per resource, or one row per model for a large cluster."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

from msgspec.structs import replace

from gpuslice.cli.output import Screen
from gpuslice.cli.text.table import table
from gpuslice.domain.inventory import Control, Enforcement
from gpuslice.domain.quantity import readable_bytes
from gpuslice.domain.team_quota import CARDS
from gpuslice.domain.text import printable
from gpuslice.reports.base import counted
from gpuslice.reports.status.cards import (
    CardUse,
    NodeUse,
    Selection,
    Totals,
    Usage,
    describe_excess,
    totals_of,
)
from gpuslice.reports.status.limits import by_means, why_not_better
from gpuslice.reports.status.reservations import Reservation
from gpuslice.reports.status.teams import TeamUse

MAX_CARDS_IN_DETAIL = 64
MAX_PROBLEMS_LISTED = 10

_COLOURS = ("cyan", "green", "magenta", "yellow", "blue")


def usage_lines(
    usage: Usage, screen: Screen, *, every_card: bool, wanted: Selection, has_gpus: bool
) -> Iterator[str]:
    if not usage.nodes:
        yield _none_like(wanted) if has_gpus else "No node reports a GPU. Run gpuslice doctor."
        yield from _teams(usage, screen)
        yield from _waiting(usage.totals, screen)
        return
    if every_card or usage.totals.cards <= MAX_CARDS_IN_DETAIL:
        for node in usage.nodes:
            yield from _node(node, screen)
    else:
        yield from _by_model(usage, screen)
    yield from _teams(usage, screen)
    yield from _totals(usage.totals, screen)
    yield from _reserved(usage.reservations, screen)


def _reserved(reservations: Sequence[Reservation], screen: Screen) -> Iterator[str]:
    rows = [
        f"{it.place} for {it.pod}, once {counted(len(it.waits_for), 'pod')} there "
        f"{'has' if len(it.waits_for) == 1 else 'have'} ended"
        for it in reservations[:MAX_PROBLEMS_LISTED]
    ]
    if more := len(reservations[MAX_PROBLEMS_LISTED:]):
        rows.append(f"and {more:,} more")
    for index, row in enumerate(rows):
        yield from screen.wrap(row, f"{'' if index else 'Reserved':<10}")


def _teams(usage: Usage, screen: Screen) -> Iterator[str]:
    teams = usage.teams
    problems = [
        *(f"team {it.name} is over its max" for it in teams if any(x.over_max for x in it.limits)),
        *(f"the quota of team {it.name} has a fault: {it.problem}" for it in teams if it.problem),
        *usage.quota_faults,
    ]
    if teams:
        heading = ["TEAM", "COUNTS", "USED", "MIN", "MAX", "BORROWED", "FAIR SHARE"]
        yield from table([heading, *(row for it in teams for row in _rows_of(it))], screen, names=2)
    yield from _problems(problems, screen)
    if teams or problems:
        yield ""


def _problems(problems: Sequence[str], screen: Screen) -> Iterator[str]:
    for problem in problems[:MAX_PROBLEMS_LISTED]:
        yield from screen.wrap(problem, "! ", "red")
    if len(problems) > MAX_PROBLEMS_LISTED:
        yield f"! and {len(problems) - MAX_PROBLEMS_LISTED:,} more"


def _rows_of(team: TeamUse) -> Iterator[list[str]]:
    """A fair share is of cards, so each team has a row of those."""
    name, cards = "  " * team.depth + team.name, str(CARDS)
    used, share = (
        CARDS.describe(Fraction(it * 100)) for it in (team.used_cards, team.fair_share_cards)
    )
    if all(limit.counts != cards for limit in team.limits):
        yield [name, cards, used, "-", "-", "-", share]
    for limit in team.limits:
        yield [name, limit.counts, *limit.readable, share if limit.counts == cards else "-"]


def _none_like(wanted: Selection) -> str:
    if wanted == Selection(free=True):
        return "No card has room for a slice."
    if wanted == Selection(unhealthy=True):
        return "No card is unhealthy or cordoned."
    if wanted.namespace and wanted == Selection(namespace=wanted.namespace):
        return f"No pod of namespace {printable(wanted.namespace)} has a card."
    return "No card matches."


def _node(node: NodeUse, screen: Screen) -> Iterator[str]:
    sliced = any(card.sells_slices for card in node.cards)
    limits = f"  ({_limits(node.enforcement)})" if sliced else ""
    yield screen.text(node.name, bold=True) + screen.text(limits, dim=True)
    if sliced and (why := why_not_better(node.enforcement)):
        yield from screen.wrap(why, "  ")
    if node.fault:
        yield from screen.wrap(f"Takes no new GPU pods: {node.fault}", "  ", "red")
    for card in node.cards:
        yield from _card(card, screen)
    yield ""


def _limits(limits: Enforcement) -> str:
    def said(control: Control) -> str:
        return by_means(limits) if control is Control.ENFORCED else control

    if limits.memory is not limits.compute:
        return f"memory limits are {said(limits.memory)}, compute limits are {said(limits.compute)}"
    if limits.memory is Control.ENFORCED:
        return f"limits are {said(limits.memory)}"
    return f"limits are {limits.memory}, not enforced"


def _condition(card: CardUse) -> tuple[str, str]:
    """A word for the card's health, and the reason for it."""
    if card.healthy:
        return "healthy", card.note
    word, _, reason = card.note.partition(": ")
    return (word, reason) if word == "cordoned" else ("unhealthy", card.note)


def _card(card: CardUse, screen: Screen) -> Iterator[str]:
    word, reason = _condition(card)
    health = screen.text(word, "green" if card.healthy else "red")
    name = screen.text(f"gpu-{card.minor} {card.model}".strip())
    uuid, state = screen.text(card.uuid, dim=True), f"{card.mode}, {health}"
    if len(f"  gpu-{card.minor} {card.model}  {card.uuid}  {card.mode}, {word}") <= screen.width:
        yield f"  {name}  {uuid}  {state}"
    else:
        yield f"  {name}  {state}"
        yield f"    {uuid}"
    if reason:
        yield from screen.wrap(reason, "    " if card.healthy else "    Reason: ", "yellow")
    if not card.sells_slices:
        return
    width = min(40, max(8, (screen.width - 48) // 2))
    compute = _bar([pod.core for pod in card.pods], card.core, width, screen)
    memory = _bar([pod.memory_bytes for pod in card.pods], card.memory_bytes, width, screen)
    size = f"{readable_bytes(card.granted_memory_bytes)} of {readable_bytes(card.memory_bytes)}"
    memory = f"{memory} {size}" if card.memory_bytes else "size unknown"
    yield f"    compute {compute} {card.granted_core:>3}%   memory {memory}"
    for index, pod in enumerate(card.pods):
        parts = (pod.core and f"{pod.core}%", pod.memory_bytes and readable_bytes(pod.memory_bytes))
        notes = (
            pod.opportunistic and "opportunistic",
            pod.offered and "past its idle timeout",
            pod.terminating and "terminating",
        )
        limit = pod.limit_bytes and f"up to {readable_bytes(pod.limit_bytes)}"
        share = ", ".join(part for part in (*parts, limit, *notes) if part)
        who = f"{pod.namespace}/{pod.name}" if pod.namespace else pod.name
        yield f"    {_fill(index, 1, screen)} {screen.text(who)}  {share}"
    for excess in card.over_grant:
        yield from screen.wrap(describe_excess(excess), "    ! ", "yellow")
    if card.unmanaged_bytes:
        held = f"{readable_bytes(card.unmanaged_bytes)} is in use outside any slice"
        yield from screen.wrap(held, "    ! ", "yellow")


def _fill(index: int, length: int, screen: Screen) -> str:
    # Neighbouring pods differ in texture too, for pipes and for those who cannot tell the colours.
    fills = "#=" if screen.ascii_only else "█▒"
    return screen.text(fills[index % 2] * length, _COLOURS[index % len(_COLOURS)])


def _bar(parts: Sequence[int], whole: int, width: int, screen: Screen) -> str:
    bar, drawn, total = "", 0, 0
    for index, part in enumerate(parts):
        total += part
        end = min(width, round(width * total / whole)) if whole else width
        bar += _fill(index, end - drawn, screen)
        drawn = end
    return bar + screen.text(("." if screen.ascii_only else "·") * (width - drawn), dim=True)


def _by_model(usage: Usage, screen: Screen) -> Iterator[str]:
    models = sorted({card.model for node in usage.nodes for card in node.cards})
    pad = max(len(screen.text(model)) for model in (*models, "unknown"))
    width = min(30, max(10, (screen.width - pad - 34) // 2))
    yield screen.text(
        f"{'MODEL':<{pad}}  NODES   CARDS  {'COMPUTE GRANTED':<{width + 5}}  MEMORY GRANTED",
        bold=True,
    )
    for model in models:
        nodes = [
            replace(node, cards=cards)
            for node in usage.nodes
            if (cards := [card for card in node.cards if card.model == model])
        ]
        row = totals_of(nodes)
        bars = "  ".join(
            f"{_bar([part], whole, width, screen)} {_percent(part, whole):>4}"
            for part, whole in (
                (row.granted_core, row.core),
                (row.granted_memory_bytes, row.memory_bytes),
            )
        )
        yield f"{screen.text(model or 'unknown'):<{pad}}  {row.nodes:>5,}  {row.cards:>6,}  {bars}"
    problems = [
        f"{node.name} takes no new GPU pods: {node.fault}" for node in usage.nodes if node.fault
    ]
    problems += [
        f"gpu-{card.minor} of {node.name} is {': '.join(filter(None, _condition(card)))}"
        for node in usage.nodes
        for card in node.cards
        if not card.healthy
    ]
    problems += [
        f"On gpu-{card.minor} of {node.name}, {describe_excess(excess)}"
        for node in usage.nodes
        for card in node.cards
        for excess in card.over_grant
        if excess.is_a_fault
    ]
    yield from _problems(problems, screen)
    yield screen.text(
        "To see each card, name a node, use a filter (see --help) or add --all.", dim=True
    )
    yield ""


def _percent(part: int, whole: int) -> str:
    return f"{100 * part // whole}%" if whole else "-"


def _totals(totals: Totals, screen: Screen) -> Iterator[str]:
    if totals.cards:
        for title, rows in _summary(totals).items():
            for index, row in enumerate(filter(None, rows)):
                yield from screen.wrap(row, f"{'' if index else title:<10}")
    yield from _waiting(totals, screen)


def _summary(totals: Totals) -> dict[str, list[str]]:
    """By title, its rows. A row with nothing to say is empty."""
    unhealthy, others = totals.unhealthy_cards, totals.cards_in_other_modes
    cards = [
        f"{totals.cards:,} on {counted(totals.nodes, 'node')}",
        f"{_are(unhealthy)} unhealthy or cordoned" if unhealthy else "",
        f"{_are(others)} not shared as slices" if others else "",
    ]
    if others == totals.cards:
        return {"Cards": cards}
    granted = f"{_percent(totals.granted_core, totals.core)} of the compute"
    if totals.memory_bytes:
        part, whole = totals.granted_memory_bytes, totals.memory_bytes
        granted += f" and {_percent(part, whole)} of the memory"
        granted += f" ({readable_bytes(part)} of {readable_bytes(whole)})"
    stranded = totals.stranded_memory_bytes
    useless = f"{readable_bytes(stranded)} of the free memory fits no running or waiting GPU pod"
    return {
        "Cards": cards,
        "Granted": [granted],
        "Free": list(_free(totals)) or ["nothing"],
        "Stranded": [useless if stranded else ""],
    }


def _free(totals: Totals) -> Iterator[str]:
    if fit := totals.largest_slice:
        compute = f"{fit.core}% of the compute" if fit.core else "no compute"
        yield f"{readable_bytes(totals.free_memory_bytes)} of memory in all"
        yield (
            f"at most {readable_bytes(fit.memory_bytes)} on one card, with {compute} "
            f"(gpu-{fit.minor} of {fit.node})"
        )
    if whole := totals.most_whole_cards_on_a_node:
        yield f"at most {counted(whole, 'whole card')} on one node"
    elif fit:
        yield "no whole card"


def _waiting(totals: Totals, screen: Screen) -> Iterator[str]:
    if totals.waiting_pods:
        pods = counted(totals.waiting_pods, "GPU pod")
        yield from screen.wrap(f"{pods}; to see why, run gpuslice explain POD", f"{'Waiting':<10}")


def _are(number: int) -> str:
    return f"{number:,} {'is' if number == 1 else 'are'}"
