"""A stand-in goes only where its pod could, by a stock kube-scheduler's filters."""

import asyncio

import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.node_rules import NodeRules
from gpuslice.kube.api import connect
from gpuslice.kube.claims import rules_of_claim
from gpuslice.kube.feed import unbound_pod
from gpuslice.kube.full_pod import FullPod
from gpuslice.scheduling.need import Domain
from gpuslice.scheduling.scaling.allowances import Allowances
from gpuslice.scheduling.scaling.stacking import stacked
from gpuslice_extender.autoscaling.stand_in import stand_in
from tests.autoscaler.simulation import REQUIRED, Simulation
from tests.build import decode, scheduler_with
from tests.stack import container, pod_manifest
from tests.support.cluster import NAMESPACES

HOSTNAME = "kubernetes.io/hostname"
EAST, WEST = {"zone": "east"}, {"zone": "west"}


def stand_ins(*containers, count=1, volumes=(), domain=None, **details):
    manifest = pod_manifest("pod", *containers, **details)
    manifest["metadata"] |= {"namespace": "default", "uid": "1"}
    pod = decode(manifest, FullPod)
    needs = Allowances(scheduler_with()._teams, ()).grant([unbound_pod(pod)] * count, 1)
    return [stand_in(replace(it, domain=domain), pod, volumes) for it in stacked(needs)]


def node_affinity(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def in_zones(*zones):
    return {"matchExpressions": [{"key": "zone", "operator": "In", "values": list(zones)}]}


def pod_affinity(kind, app, key):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}
    return {"affinity": {kind: {REQUIRED: [term]}}}


def test_it_fits_only_a_node_type_that_could_hold_its_pod(stack):
    left_over = Simulation(stack).left_over
    h100 = {names.INCLUDE_MODELS: "h100"}
    for pods, refusing, accepting in (
        (stand_ins(memory="30Gi"), "l4:8", "l40s:1"),
        (stand_ins(count=2, shared=4, ratio=40), "h100:2", "h100:4"),
        (stand_ins(count=2, gpu=10, annotations=h100), "a100-80gb:8", "h100:1"),
        (stand_ins(gpu=10, annotations={names.EXCLUDE_MODELS: "t4"}), "t4:1", "l4:1"),
        (stand_ins(count=3, gpu=60), "h100:2", "h100:3"),
    ):
        assert left_over(pods, 1, refusing) > 0
        assert left_over(pods, 1, accepting) == 0
    assert left_over(stand_ins(count=3, gpu=10, cpu=30), 1) == 1


def test_it_keeps_to_its_pods_selectors_volumes_and_neighbours(stack):
    left_over, admin = Simulation(stack).left_over, stack.admin
    stack.add_node("database", labels=EAST)
    stack.submit("database", cpu=1, labels={"app": "db"}, spec={"nodeName": "database"})
    topologies = [{"matchLabelExpressions": [{"key": "zone", "values": ["east"]}]}]
    storage = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "east"},
    }
    storage |= {"provisioner": "a.io/b", "volumeBindingMode": "WaitForFirstConsumer"}
    admin.apply(
        "/apis/storage.k8s.io/v1/storageclasses", storage | {"allowedTopologies": topologies}
    )
    claim = {
        "storageClassName": "east",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": 1}},
    }
    admin.create(
        f"{NAMESPACES}/simulation/persistentvolumeclaims",
        {"metadata": {"name": "data"}, "spec": claim},
    )

    async def rules():
        async with connect(stack.plane.kubeconfig) as api:
            return await rules_of_claim(api, "simulation/data")

    either = node_affinity(in_zones("west"), in_zones("east"))
    east_only = [
        *stand_ins(gpu=10, spec={"nodeSelector": EAST}),
        *stand_ins(gpu=10, spec=node_affinity(in_zones("north"), in_zones("east"))),
        *stand_ins(gpu=10, spec=either, volumes=[asyncio.run(rules())]),
        *stand_ins(gpu=10, spec=pod_affinity("podAffinity", "db", "zone")),
        *stand_ins(gpu=10, domain=Domain("zone", "east", "g")),
    ]
    assert left_over(east_only, 1, labels=WEST) == len(east_only)
    assert left_over(east_only, 1, labels=EAST) == 0
    away = stand_ins(gpu=10, spec=pod_affinity("podAntiAffinity", "db", "zone"))
    assert (left_over(away, 1, labels=EAST), left_over(away, 1, labels=WEST)) == (1, 0)
    together = stand_ins(count=2, gpu=800, domain=Domain("zone", None, "g"))
    assert (left_over(together, 2), left_over(together, 2, labels=WEST)) == (2, 0)

    apart = pod_affinity("podAntiAffinity", "self", HOSTNAME)
    port = container(gpu=10) | {"ports": [{"containerPort": 80, "hostPort": 80}]}
    assert left_over(stand_ins(count=3, gpu=10, labels={"app": "self"}, spec=apart), 2) == 1
    assert left_over(stand_ins(port, count=3), 2) == 1


@pytest.mark.parametrize(
    "details",
    [
        {"volumes": [NodeRules(required=())]},
        {
            "spec": node_affinity(
                {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}
            )
        },
    ],
)
def test_there_is_none_for_a_pod_with_no_volume_or_with_a_node_of_its_own(details):
    assert stand_ins(gpu=10, **details) == [None]


def test_it_has_nothing_that_karpenter_ignores_a_pod_for_and_nothing_private():
    not_there = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["a"]}]}
    secret = container(gpu=10) | {"env": [{"name": "KEY", "value": "secret"}]}
    (manifest,) = stand_ins(secret, labels={"app": "secret"}, spec=node_affinity(not_there))
    assert "matchFields" not in str(manifest)
    assert "secret" not in str(manifest)
