"""Topology domains: the nodes that agree in the labels of some levels, such as a block's racks."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from gpuslice.domain.gang import Membership
from gpuslice.domain.gang_topology import MAX_LEVELS, NO_LEVELS, Levels
from gpuslice.scheduling.state.nodes import Nodes

# Racks of different blocks may have the same name, so a domain is known by all its values.
Path = tuple[str | None, ...]


class Domain(NamedTuple):
    nodes: Collection[str]
    # At most how many of the members it has room for.
    room: int


class Supply(NamedTuple):
    """For like members."""

    members: int
    # How many each node has room for.
    copies: Mapping[str, int]


def levels_of(membership: Membership | None) -> Levels:
    return membership.levels if membership else NO_LEVELS


def preferred_by(members: Iterable[Membership]) -> tuple[str, ...]:
    """Where they disagree, the longest list counts."""
    lists = (it.levels.preferred for it in members)
    return max(lists, key=lambda it: (len(it), it), default=())


def required_by(members: Collection[Membership]) -> str:
    """Of the whole gang, which may be one pod set."""
    sets = {(it.levels.set_key, it.levels.pod_set) for it in members}
    stated = max((it.topology_key for it in members), default="")
    return stated or (sets.pop()[0] if len(sets) == 1 else "")


def path_of(nodes: Nodes, node: str, keys: Sequence[str]) -> Path:
    return tuple(map(nodes.labels(node).get, keys))


def ranked(
    nodes: Nodes, keys: Sequence[str], anchors: Iterable[str], supply: Sequence[Supply], unseen: int
) -> list[Domain]:
    """The tightest that has room for all comes first, and then the roomiest.

    If any of the `anchors` is in a domain, only such domains count.
    """
    paths = {node: path_of(nodes, node, keys) for node in nodes.names} if keys else {}
    anchored = {paths[it] for it in anchors if it in paths and None not in paths[it]}
    domains: dict[Path, set[str]] = {}
    for node, path in paths.items():
        if None not in path and (path in anchored or not anchored):
            domains.setdefault(path, set()).add(node)
    room, spare = dict[Path, int].fromkeys(domains if keys else [()], unseen), Counter[Path]()
    for members, on_nodes in supply:
        copies = Counter[Path]()
        for node, some in on_nodes.items():
            copies[paths.get(node, ())] += some
        spare = spare or copies
        for path in room:
            room[path] += min(members, copies[path])
    in_order = sorted(room, key=lambda it: (-room[it], spare[it], it))
    return [Domain(domains.get(it, nodes.names), room[it]) for it in in_order]


def fewest(
    nodes: Nodes,
    keys: Sequence[str],
    copies: Mapping[str, int],
    used: Collection[str],
    left: Callable[[], int],
) -> Iterator[Mapping[str, int]]:
    """Split `copies` into the narrowest domains, in the order in which to fill them.

    At each level those in use come first. Then comes the roomiest, until one can take all the
    members that are `left`: then the tightest of those. Nodes without the label come last.
    """
    if not keys:
        yield copies
        return
    groups: dict[str | None, dict[str, int]] = {}
    for node, some in copies.items():
        groups.setdefault(nodes.labels(node).get(keys[0]), {})[node] = some
    room = {value: sum(group.values()) for value, group in groups.items()}
    in_use = {nodes.labels(node).get(keys[0]) for node in used}
    while room:
        need = left()
        *_, value = min(
            (it is None, it not in in_use, some < need, abs(some - need), it)
            for it, some in room.items()
        )
        del room[value]
        inside = [node for node in used if nodes.labels(node).get(keys[0]) == value]
        yield from fewest(nodes, keys[1:], groups[value], inside, left)


def unknown_required(nodes: Nodes, members: Collection[Membership]) -> str:
    keys = {key for it in members for key in (it.topology_key, it.levels.set_key)}
    return _unknown(nodes, sorted(keys - {""}), "requires")


def unmet_wishes(nodes: Nodes, members: Collection[Membership]) -> str:
    """A clause about what it asks for in vain, and starts without."""
    unheeded = sorted({key for it in members for key in it.levels.unheeded})[:MAX_LEVELS]
    clauses = (
        _unknown(nodes, preferred_by(members), "prefers"),
        f"gpuslice does not heed its {', '.join(unheeded)}" * bool(unheeded),
    )
    return ", and ".join(filter(None, clauses))


def _unknown(nodes: Nodes, keys: Iterable[str], verb: str) -> str:
    """A clause about the first key that no node has, if there is one."""
    for key in keys:
        if not any(key in nodes.labels(node) for node in nodes.names):
            known = sorted(set[str]().union(*map(nodes.labels, nodes.names)))
            # A prefix is easily left out, and long ones make unlike keys look alike.
            by_name = {it.rpartition("/")[2]: it for it in known}
            close = get_close_matches(key.rpartition("/")[2], by_name, 1, 0.75)
            hint = "".join(f" (did you mean {by_name[it]}?)" for it in close)
            return f"no node has the label {key} that its topology {verb}{hint}"
    return ""
