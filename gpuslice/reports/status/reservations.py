"""The room that is left to drain, as the waiting pods' conditions show it."""

from collections.abc import Iterator

from gpuslice.domain.site import Site
from gpuslice.kube.moves import reserved_for
from gpuslice.reports.base import Report, listed
from gpuslice.reports.snapshot import Snapshot


class Reservation(Report, kw_only=True):
    # As NAMESPACE/NAME.
    pod: str
    node: str
    minors: list[int]
    whole_node: bool
    # The pods that are still on those cards.
    waits_for: list[str]

    @property
    def place(self) -> str:
        cards = listed([f"gpu-{minor}" for minor in self.minors], 8)
        return f"{cards} of {self.node}" if cards and not self.whole_node else f"node {self.node}"


def reservations_of(snapshot: Snapshot) -> dict[str, Reservation]:
    """By the UID of the pod that waits."""
    sites = ((uid, reserved_for(pod)) for uid, pod in snapshot.pods.items())
    return {uid: _reservation(snapshot, uid, site) for uid, site in sites if site}


def _reservation(snapshot: Snapshot, uid: str, site: Site) -> Reservation:
    gpus = snapshot.state(site.node).gpus
    minors = [gpu.minor for gpu in gpus if gpu.uuid in site.cards]
    return Reservation(
        pod=snapshot.pods[uid].metadata.key,
        node=site.node,
        minors=minors,
        whole_node=len(minors) == len(gpus),
        waits_for=sorted(snapshot.pods[it].metadata.key for it in bound_on(snapshot, site)),
    )


def bound_on(snapshot: Snapshot, site: Site) -> Iterator[str]:
    """The UIDs of the pods that have a slice there."""
    for uid, footprint in snapshot.view.footprints_on(site.node).items():
        gpus = [snapshot.view.gpu(site.node, card) for card, _ in footprint.shares]
        there = any(gpu and gpu.uuid in site.cards for gpu in gpus) if site.cards else gpus
        if there and uid in snapshot.pods and snapshot.pods[uid].spec.node_name:
            yield uid
