"""MIG on simulated cards, under the placement rules of the real ones."""

import threading
import uuid
from collections.abc import Mapping
from pathlib import Path

from gpuslice.domain.sharing.geometry import Piece, Profile
from gpuslice.domain.sharing.profiles import gigabytes
from gpuslice_nodeagent.hardware.mig import Instance, MigCard, MigError
from gpuslice_nodeagent.node.state import StateFile


def _instance_uuid(card: str, piece: Piece) -> str:
    return f"MIG-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{card}/{piece.profile}/{piece.start}')}"


class SimulatedMig:
    """Instances outlive the agent, as real ones do. Deleting their file is a reboot."""

    def __init__(
        self, profiles: Mapping[str, tuple[Profile, ...]], directory: Path | None, node: str
    ) -> None:
        self._profiles = profiles
        self._file = StateFile(directory, "simulated-mig.json", node, dict[str, tuple[Piece, ...]])
        # Only the cards on which MIG is enabled.
        self._cards = self._file.load() or {}
        self._lock = threading.Lock()

    def read(self, card: str) -> MigCard:
        pieces = self._cards.get(card)
        instances = (
            Instance(
                piece=piece,
                gpu_instance=piece.start + 1,
                uuid=_instance_uuid(card, piece),
                index=index,
                memory_mib=1024 * gigabytes(piece.profile),
            )
            for index, piece in enumerate(pieces or ())
        )
        return MigCard(
            enabled=pieces is not None,
            profiles=self._profiles.get(card, ()),
            instances=tuple(instances),
        )

    def set_enabled(self, card: str, enabled: bool) -> None:
        if not self._profiles.get(card):
            raise MigError(f"{card} does not support MIG")
        if self._cards.get(card) and not enabled:
            raise MigError(f"cannot turn MIG off for {card}: it has instances")
        self._set(card, self._cards.get(card, ()) if enabled else None)

    def create(self, card: str, piece: Piece) -> None:
        table = {profile.name: profile for profile in self._profiles.get(card, ())}
        pieces, profile = self._cards.get(card), table.get(piece.profile)
        if pieces is None or profile is None or piece.start not in profile.starts:
            raise MigError(f"cannot create {piece.profile} at {piece.start} on {card}")
        overlaps = any(
            other.start < piece.start + profile.size
            and piece.start < other.start + table[other.profile].size
            for other in pieces
        )
        if overlaps or sum(other.profile == piece.profile for other in pieces) >= profile.most:
            raise MigError(f"cannot create {piece.profile} on {card}: insufficient resources")
        self._set(card, (*pieces, piece))

    def destroy(self, card: str, piece: Piece) -> None:
        if card in self._cards:
            self._set(card, tuple(other for other in self._cards[card] if other != piece))

    def _set(self, card: str, pieces: tuple[Piece, ...] | None) -> None:
        with self._lock:
            cards = {**self._cards, card: pieces}
            self._cards = {key: value for key, value in cards.items() if value is not None}
            self._file.save(self._cards)
