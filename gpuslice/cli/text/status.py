"""`Usage` as text: each card with a bar per resource, or one row per model for a large cluster."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuslice.cli.output import Screen
from gpuslice.domain.quantity import readable_bytes
from gpuslice.reports.base import counted
from gpuslice.reports.usage import CardUse, NodeUse, Totals, Usage, totals_of

MAX_CARDS_IN_DETAIL = 64
MAX_PROBLEMS_LISTED = 10

_COLOURS = ("cyan", "green", "magenta", "yellow", "blue")


def usage_lines(usage: Usage, screen: Screen, *, every_card: bool) -> Iterator[str]:
    if not usage.nodes:
        yield "No GPUs found."
        return
    if every_card or usage.totals.cards <= MAX_CARDS_IN_DETAIL:
        for node in usage.nodes:
            yield from _node(node, screen)
    else:
        yield from _by_model(usage, screen)
    yield from _totals(usage.totals, screen)


def _node(node: NodeUse, screen: Screen) -> Iterator[str]:
    limits = node.enforcement
    told = f"(memory {limits.memory}, compute {limits.compute})"
    yield f"{screen.text(node.name, bold=True)} {screen.text(told, dim=True)}"
    if node.fault:
        yield from screen.wrap(f"takes no GPU pod: {node.fault}", "  ", "red")
    for card in node.cards:
        yield from _card(card, screen)
    yield ""


def _card(card: CardUse, screen: Screen) -> Iterator[str]:
    word, colour = ("healthy", "green") if card.healthy else ("unhealthy", "red")
    health = screen.text(word, colour)
    name = screen.text(f"gpu-{card.minor} {card.model}".strip())
    uuid, state = screen.text(card.uuid, dim=True), f"{card.mode}, {health}"
    if len(f"  gpu-{card.minor} {card.model}  {card.uuid}  {card.mode}, {word}") <= screen.width:
        yield f"  {name}  {uuid}  {state}"
    else:
        yield f"  {name}  {state}"
        yield f"    {uuid}"
    if card.note:
        yield from screen.wrap(card.note, "    ", "yellow")
    if not card.sells_slices:
        return
    width = min(40, max(8, (screen.width - 48) // 2))
    compute = _bar([pod.core for pod in card.pods], card.core, width, screen)
    memory = _bar([pod.memory_bytes for pod in card.pods], card.memory_bytes, width, screen)
    size = f"{readable_bytes(card.granted_memory_bytes)} of {readable_bytes(card.memory_bytes)}"
    yield f"    compute {compute} {card.granted_core:>3}%   memory {memory} {size}"
    for index, pod in enumerate(card.pods):
        share = (f"{pod.core}%, " if pod.core else "") + readable_bytes(pod.memory_bytes)
        yield f"    {_fill(index, 1, screen)} {screen.text(f'{pod.namespace}/{pod.name}')}  {share}"
    if card.unmanaged_bytes:
        held = f"{readable_bytes(card.unmanaged_bytes)} is held by unmanaged processes"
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
    width = min(30, max(5, (screen.width - pad - 34) // 2))
    yield screen.text(
        f"{'MODEL':<{pad}}  NODES   CARDS  {'COMPUTE':<{width + 5}}  MEMORY", bold=True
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
    problems = [f"{node.name} takes no GPU pod: {node.fault}" for node in usage.nodes if node.fault]
    problems += [
        f"gpu-{card.minor} of {node.name} is unhealthy: {card.note or 'no reason given'}"
        for node in usage.nodes
        for card in node.cards
        if not card.healthy
    ]
    for problem in problems[:MAX_PROBLEMS_LISTED]:
        yield from screen.wrap(problem, "! ", "red")
    if len(problems) > MAX_PROBLEMS_LISTED:
        yield f"! and {len(problems) - MAX_PROBLEMS_LISTED:,} more"
    yield screen.text("To see cards, name a node, filter (see --help) or add --all.", dim=True)
    yield ""


def _percent(part: int, whole: int) -> str:
    return f"{100 * part // whole}%" if whole else "-"


def _totals(totals: Totals, screen: Screen) -> Iterator[str]:
    unhealthy = f", {totals.unhealthy_cards:,} unhealthy" if totals.unhealthy_cards else ""
    others = totals.cards_in_other_modes
    modes = f", {others:,} not sold in slices and left out below" if others else ""
    rows = {
        "Cards": f"{totals.cards:,} on {counted(totals.nodes, 'node')}{unhealthy}{modes}",
        "Granted": f"{_percent(totals.granted_core, totals.core)} of compute, "
        f"{_percent(totals.granted_memory_bytes, totals.memory_bytes)} of memory "
        f"({readable_bytes(totals.granted_memory_bytes)} of {readable_bytes(totals.memory_bytes)})",
        "Largest": _largest(totals),
        "Stranded": f"{readable_bytes(totals.stranded_memory_bytes)} of the "
        f"{readable_bytes(totals.free_memory_bytes)} free fits no pod like those now here",
    }
    if totals.waiting_pods:
        rows["Waiting"] = f"{counted(totals.waiting_pods, 'GPU pod')}; see gpuslice explain POD"
    for title, text in rows.items():
        yield from screen.wrap(text, f"{title:<10}")


def _largest(totals: Totals) -> str:
    fit, whole = totals.largest_slice, totals.most_whole_cards_on_a_node
    cards = f"{counted(whole, 'whole card')} on one node" if whole else "no whole card"
    if fit is None:
        return cards if whole else "nothing is free"
    size = readable_bytes(fit.memory_bytes)
    return f"{size} with {fit.core}% compute, on gpu-{fit.minor} of {fit.node}; {cards}"
