"""The plans of `defrag` and `drain` as text."""

from collections.abc import Iterator

from gpuslice.cli.output import Screen
from gpuslice.domain import names
from gpuslice.reports.base import counted, listed
from gpuslice.reports.moves.plans import Cards, Defrag, Drain, PodOnCards


def defrag_lines(plan: Defrag, screen: Screen) -> Iterator[str]:
    if not plan.movable_pods:
        yield from screen.wrap(
            f'No pod may be moved. That takes the label {names.MOVABLE}: "true" on a GPU pod, a '
            "controller that replaces it, and no mark that protects it. On a namespace, the label "
            "covers only servers with no local data."
        )
    elif not plan.moves:
        yield from screen.wrap("No move would start a waiting pod, or free a card or a node.")
    if not plan.moves:
        return
    before, after = plan.idle_before, plan.idle_after
    gains = [f"{it.namespace}/{it.name} starts on {it.cards.node}" for it in plan.starts]
    gains += [
        f"idle {noun}: {then:,} in place of {now:,}"
        for noun, now, then in (
            ("nodes", before.nodes, after.nodes),
            ("cards", before.cards, after.cards),
        )
        if then > now
    ]
    for title, rows in (("Move", [*map(_move, plan.moves)]), ("Gain", gains)):
        for index, row in enumerate(rows):
            yield from screen.wrap(row, f"{'' if index else title:<6}")


def drain_lines(plan: Drain, screen: Screen) -> Iterator[str]:
    place, going = place_of(plan), [it for it in plan.pods if not it.awaited]
    fitting, total = sum(it.to is not None for it in going), len(going)
    if not plan.pods:
        yield screen.text(f"No pod runs on a slice of {place}.")
    for pod in (it for it in plan.pods if it.awaited):
        yield from screen.wrap(f"Waiting for {pod.namespace}/{pod.name} to finish.")
    if going:
        verb, other = "has" if fitting == 1 else "have", "other " * (total < len(plan.pods))
        pods = counted(total, f"{other}GPU pod")
        summary = f"{fitting:,} of the {pods} on {place} {verb} room elsewhere."
        yield from screen.wrap(summary, colour="green" if fitting == total else "red")
    for pod in going:
        row = _move(pod) if pod.to else f"{pod.namespace}/{pod.name}"
        if pod.objection:
            row += f"{', but' if pod.to else ':'} {pod.objection}"
        yield from screen.wrap(row, "  Stuck " if pod.objection else "  Move  ")
    for pod in plan.gang_members:
        yield from screen.wrap(f"{_move(pod)}, with its gang", "  Move  ")


def place_of(plan: Drain) -> str:
    return f"node {plan.cards.node}" if plan.whole_node else _cards(plan.cards)


def _move(pod: PodOnCards) -> str:
    assert pod.to
    return f"{pod.namespace}/{pod.name} from {_cards(pod.cards)} to {_cards(pod.to)}"


def _cards(cards: Cards) -> str:
    minors = listed([f"gpu-{minor}" for minor in cards.minors], 8)
    return f"{minors} of {cards.node}" if minors else cards.node
