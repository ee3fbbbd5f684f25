"""Whether a card's owners lack compute beside opportunistic pods, and what those may use. No I/O.

NVML shows what a process gets, and not what it wants. So an owner is taken to lack compute when
the card is full, and the owner is at work and has less than its grant.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from gpuslice.domain.offers import HEADROOM, spare_core_in
from gpuslice_nodeagent.metering.reading import ContainerKey, MeteredContainer, Reading

FULL = 95


@dataclass(frozen=True, slots=True)
class CardLoad:
    """In percent of the card's compute."""

    total: int
    # What each opportunistic container uses, and what it has asked for.
    guests: Mapping[ContainerKey, int]
    wanted: Mapping[ContainerKey, int]
    # By pod UID: what an owner may lack.
    lacking: Mapping[str, int]

    def limits(self) -> dict[ContainerKey, int]:
        """Guests share what is spare by what they asked for. To a library, 0 is no limit."""
        owners = self.total - sum(self.guests.values())
        spare = 100 - (owners and owners + HEADROOM) - sum(self.lacking.values())
        part = spare / sum(self.wanted.values())
        return {key: max(int(wanted * part), 1) for key, wanted in self.wanted.items()}

    def yielders(self, leaving: set[str]) -> list[str]:
        """The UIDs of the fewest pods whose compute makes up what the owners lack."""
        staying = {key: used for key, used in self.guests.items() if key[0] not in leaving}
        freed = sum(self.guests.values()) - sum(staying.values())
        short, uids = sum(self.lacking.values()) - freed, []
        for key in sorted(staying, key=staying.__getitem__, reverse=True):
            # A pod that is throttled to next to nothing has nothing to give.
            if short > 0 and self.guests[key] > 1:
                short -= self.guests[key]
                uids.append(key[0])
        return uids


def spare_core_of(container: MeteredContainer) -> int:
    return spare_core_in(container.pod.metadata.labels, container.pod.metadata.annotations)


def loads_of(reading: Reading) -> dict[str, CardLoad]:
    """Of each card that has an opportunistic container and tells of compute."""
    wanted: dict[str, dict[ContainerKey, int]] = {}
    for key, container in reading.containers.items():
        for piece in container.slices if (core := spare_core_of(container)) else ():
            wanted.setdefault(piece.uuid, {})[key] = core
    known = (it for it in wanted if it in reading.cards and reading.cards[it].core_known)
    return {uuid: _load(reading, uuid, wanted[uuid]) for uuid in known}


def _load(reading: Reading, uuid: str, wanted: Mapping[ContainerKey, int]) -> CardLoad:
    card = reading.cards[uuid]
    guests = {key: card.granted[key].core for key in wanted if key in card.granted}
    lacking: dict[str, int] = {}
    for key, use in card.granted.items() if card.total.core >= FULL else ():
        granted = sum(it.core for it in reading.containers[key].granted if it.uuid == uuid)
        # With no grant of compute it still comes first, and may want as much again.
        short = (granted or max(2 * use.core, HEADROOM)) - use.core
        if key not in wanted and use.core and short > 0:
            lacking[key[0]] = lacking.get(key[0], 0) + short
    return CardLoad(card.total.core, guests, wanted, lacking)
