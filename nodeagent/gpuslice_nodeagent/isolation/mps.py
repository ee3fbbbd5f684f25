"""Slices as clients of one MPS daemon, since a container can reach only one."""

from collections.abc import Iterable
from pathlib import Path

from gpuslice_nodeagent.isolation.provider import Subject
from gpuslice_nodeagent.kubelet.edits import ContainerEdits
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.mps.daemon import MpsDaemon
from gpuslice_nodeagent.mps.files import DaemonFiles, Request, load, mps_root

_NAME = "slices"


class MpsSlices:
    variables: tuple[str, ...] = ("CUDA_MPS_",)
    paths: tuple[str, ...] = ("/var/run/nvidia-mps", "/run/nvidia-mps")

    def __init__(self, state: Path) -> None:
        self._daemon = MpsDaemon(state, _NAME)
        self._request = DaemonFiles(mps_root(state) / _NAME).request
        self._cards: tuple[str, ...] = ()

    def steer(self, wanted: Iterable[str], *, has_clients: bool) -> tuple[str, ...]:
        """The cards that the daemon has. A change restarts it, so that waits for its clients."""
        request = load(self._request, Request)
        cards = request.cards if request and has_clients else tuple(sorted(wanted))
        if cards:
            self._daemon.request(cards)
        elif request:
            self._daemon.release()
        self._cards = cards
        return cards

    async def outfit(self, subject: Subject) -> ContainerEdits:
        sizes = [piece.memory_bytes for piece in subject.slices]
        return self._daemon.client_edits(sizes, subject.slices[0].core)

    async def check(self, subject: Subject) -> None:
        for piece in subject.slices:
            if piece.uuid not in self._cards:
                raise Refused(f"the MPS daemon does not have {piece.uuid} yet")
        if reason := await self._daemon.objection():
            raise Refused(reason)
