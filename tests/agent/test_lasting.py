"""The evidence for an eviction: it never overstates use, and it seldom rewrites the Device."""

from itertools import groupby

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Gpu, Inventory, Lasting, Share
from gpuslice.domain.quantity import GI, MI
from gpuslice.kube.devices import DETAILS_ANNOTATION, device_manifest, inventory_of
from gpuslice.kube.objects import Device, Metadata
from gpuslice_nodeagent.metering.excess import DampedExcess, with_excess
from gpuslice_nodeagent.metering.lasting import Burst, LastingExcess
from gpuslice_nodeagent.metering.reading import CardReading, MeteredContainer, Reading
from gpuslice_nodeagent.pods.node_pod import NodePod
from gpuslice_nodeagent.settings.metering import MeterSettings
from tests.build import decode

CARD = Gpu(uuid="A", minor=0, memory_bytes=80 * GI)
MAIN, SIDE, CALM = ("u", "main"), ("u", "side"), ("v", "main")


def devices(uses, calm_gi=50, limited=(), evict=False, kind="slices", side=0, host=(), **bursts):
    """After each reading of `uses`, at the agent's default pace and grace. The grant is 20Gi."""
    containers = {
        key: MeteredContainer(
            NodePod(Metadata(uid=key[0])), key[1], **{kind: (Slice("A", 0, size * GI),)}
        )
        for key, size in ((MAIN, 20), (SIDE, 10), (CALM, calm_gi))
    }
    peaks, lasting, shown = DampedExcess(30, {}), LastingExcess(MeterSettings(evict=evict)), []
    for index, used in enumerate(uses):
        card = CardReading(True, {MAIN: Share(0, used or 0), SIDE: Share(0, side)})
        card.host_processes[1] = Share(0, host[index] if host else 0)
        reading = Reading(2 * index, containers, {} if used is None else {"A": card})
        peaks.update(reading)
        lasting.update(reading, limited, **bursts)
        shown.append(lasting.added_to(Inventory(gpus=with_excess([CARD], peaks.shown))))
    return shown


def evidence(uses, **details):
    named = (it.gpus[0].over_grant for it in devices(uses, **details))
    return [some[0].lasting if some else None for some in named]


def test_it_is_the_least_use_of_a_whole_grace_period_and_falls_at_once():
    shown = evidence([60 * GI] * 3 + [21 * GI + 1] + [60 * GI] * 18 + [22 * GI, 20 * GI])
    assert shown[:15] == [None] * 15
    assert shown[15:20] == [Lasting(seconds=30, pod_bytes=21 * GI + 1)] * 5
    assert shown[20] == Lasting(seconds=40, pod_bytes=60 * GI)
    assert shown[22:] == [Lasting(seconds=40, pod_bytes=22 * GI), None]


@pytest.mark.parametrize("pause", [20 * GI, None], ids=["within its grant", "not measured"])
def test_spikes_never_add_up(pause):
    assert not any(evidence(([70 * GI] * 15 + [pause]) * 5, evict=True))


def test_the_count_goes_on_only_while_somebody_may_be_harmed():
    growth = [30 * GI + n * MI for n in range(1, 151)]
    assert len(list(groupby(evidence(growth)))) == 1 + 27
    assert len(list(groupby(devices(growth, calm_gi=30)))) == 1
    assert evidence(growth, calm_gi=30, evict=True)[-1].seconds == 290


def test_the_pods_other_containers_count_with_what_they_use():
    assert evidence([25 * GI] * 16, side=3 * GI)[-1].pod_bytes == 28 * GI


def test_a_burst_is_not_forgiven_what_a_sibling_leaves_unused():
    bursts = {(MAIN, "A"): Burst(40 * GI, enforced=True)}
    assert evidence([28 * GI] * 16, bursts=bursts)[-1].pod_bytes == 38 * GI


def test_processes_with_no_grant_count_with_their_least_use_too():
    host = [20 * GI] * 5 + [12 * GI] + [20 * GI] * 10 + [11 * GI, 0]
    shown = evidence([30 * GI] * 18, calm_gi=30, host=host)[15:]
    assert [it and it.outsiders_bytes for it in shown] == [12 * GI, 11 * GI, None]


@pytest.mark.parametrize("evict", [False, True])
def test_a_limited_container_is_forgiven_its_cuda_contexts(evict):
    contexts = [20 * GI + 700 * MI] * 16
    assert evidence(contexts, evict=evict, limited={MAIN})[-1] is None
    assert evidence(contexts, evict=evict)[-1].pod_bytes == contexts[0]
    assert evidence([25 * GI] * 16, evict=evict, limited={MAIN})[-1].pod_bytes == 24 * GI


def test_a_share_of_a_card_in_mps_mode_is_reported_too():
    assert evidence([21 * GI] * 16, kind="mps_shares", evict=True)[-1].pod_bytes == 21 * GI


def test_the_device_only_gains_fields_and_reads_without_them():
    inventory = devices([30 * GI] * 16, evict=True)[-1]
    manifest = device_manifest("node", "uid", inventory, "now")
    assert inventory_of(decode(manifest, Device)) == inventory

    annotations = manifest["metadata"]["annotations"]
    details = msgspec.json.decode(annotations[DETAILS_ANNOTATION])
    (excess,) = details["cards"]["A"]["overGrant"]
    assert (details["version"], details.pop("evictOverGrant")) == (1, True)
    assert excess.pop("lasting") == {"seconds": 30, "podBytes": 30 * GI, "outsidersBytes": 0}
    annotations[DETAILS_ANNOTATION] = msgspec.json.encode(details).decode()
    old = inventory_of(decode(manifest, Device))
    assert old.gpus[0].over_grant == (replace(inventory.gpus[0].over_grant[0], lasting=None),)
    assert not old.evict_over_grant
