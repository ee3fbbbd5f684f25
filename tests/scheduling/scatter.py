"""Pods put on chosen cards, so that a test starts from a fragmented cluster."""

from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.demand import ANY_CARD
from gpuslice.scheduling.patience import Patience
from tests.scheduling.play import Play

MOVABLE = {names.MOVABLE: "true"}
EIGHT = [80] * 8


def cluster(patience=None, **sizes_by_node):
    play = Play(patience or Patience(move_after=10, reserve_after=0), **sizes_by_node)
    play.replaces = True
    return play


def put(play, name, node, *minors, gpu=None, labels=MOVABLE, owner=True, **details):
    """Bound to these cards, though it could run on any."""
    uuids = ",".join(f"GPU-{node}-{minor}" for minor in minors)
    details |= {"annotations": {names.INCLUDE_UUIDS: uuids} | details.get("annotations", {})}
    owner = name if owner is True else owner
    play.submit(name, gpu=gpu or 100 * len(minors), labels=labels, owner=owner, **details)
    play.run(0.2)
    spec = play.specs[name]
    play.specs[name] = replace(spec, demand=replace(spec.demand, cards=ANY_CARD))
    play.see_bound(name, play.scheduler.view.promise(name).footprint)


def one_on_each(patience=None, nodes="abcd", **details):
    """Four small pods that keep a pod of eight cards off a cluster of 32."""
    play = cluster(patience, **dict.fromkeys(nodes, EIGHT))
    for node in nodes:
        put(play, f"small-{node}", node, 0, **details)
    return play


def cards_of(play, uid):
    return [card for card, _ in play.scheduler.view.promise(uid).footprint.shares]
