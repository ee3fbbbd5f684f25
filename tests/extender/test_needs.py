"""Which pods must leave a node besides those on the card, and when that cannot be known."""

from collections import Counter

import pytest

from gpuslice.kube.fit.needs import TargetNode, Unsettled, needs_of
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Node
from tests.build import decode
from tests.stack import container, pod_manifest

LABELS = {"host": "n", "zone": "a"}
WEB = {"app": "web"}
TERMINATING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def pod(name, spec=None, *, cpu=2, priority=0, nominated="", **metadata):
    manifest = pod_manifest(name, cpu=cpu, spec={"priority": priority, **(spec or {})})
    manifest["metadata"] |= {"uid": name, "namespace": "default", "labels": WEB, **metadata}
    return decode(manifest | {"status": {"nominatedNodeName": nominated}}, FullPod)


def needs(spec, *bound, proposed=(), unlisted=(), cpus=3, node_spec=None, **target):
    """Those of an urgent pod that asks for two CPUs."""
    node = {
        "metadata": {"name": "n", "labels": LABELS},
        "spec": node_spec or {},
        "status": {"allocatable": {"cpu": str(cpus), "pods": "110"}},
    }
    target = TargetNode(node=decode(node, Node), bound=bound, **target)
    return needs_of(pod("urgent", spec, priority=10), target, proposed, unlisted)


def port(sidecar=None, **details):
    ports = {"ports": [{"hostPort": 80, **details}]}
    if sidecar is None:
        return {"containers": [container(cpu=2) | ports]}
    return {"initContainers": [container("init", sidecar) | ports]}


def volume(**source):
    return {"volumes": [{"name": "v", **source}]}


def claim(name):
    return volume(persistentVolumeClaim={"claimName": name})


def affinity(kind, *terms):
    full = [{"labelSelector": {"matchLabels": WEB}, "topologyKey": "host"} | it for it in terms]
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": full}}}


def apart(**term):
    return affinity("podAntiAffinity", term)


def spread(**details):
    constraint = {"whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": WEB}}
    return {"topologySpreadConstraints": [constraint | {"topologyKey": "zone"} | details]}


def gce(read_only):
    return volume(gcePersistentDisk={"pdName": "d", "readOnly": read_only})


def rbd(*monitors):
    return volume(rbd={"monitors": monitors, "image": "i"})


def ebs(name):
    return volume(awsElasticBlockStore={"volumeID": name, "readOnly": True})


# Whether the other pod must go: always, only if kube-scheduler proposes it, or never.
CLASHES = {
    "port": (port(), pod("o", port(protocol="TCP")), "always"),
    "sidecar's port": (port(sidecar=True), pod("o", port()), "always"),
    "init container's port": (port(), pod("o", port(sidecar=False)), "never"),
    "other protocol": (port(), pod("o", port(protocol="UDP")), "never"),
    "any address": (port(), pod("o", port(hostIP="10.0.0.1")), "always"),
    "one address": (port(hostIP="10.0.0.1"), pod("o", port()), "always"),
    "other address": (port(hostIP="10.0.0.2"), pod("o", port(hostIP="10.0.0.1")), "never"),
    "exclusive claim": (claim("mine"), pod("o", claim("mine")), "always"),
    "shared claim": (claim("ours"), pod("o", claim("ours")), "never"),
    "claim's namesake": (claim("mine"), pod("o", claim("mine"), namespace="x"), "never"),
    "disk that we write": (gce(False), pod("o", gce(True)), "always"),
    "disk that it writes": (gce(True), pod("o", gce(False)), "always"),
    "disk that both read": (gce(True), pod("o", gce(True)), "never"),
    "EBS disk": (ebs("a"), pod("o", ebs("a")), "always"),
    "other EBS disk": (ebs("a"), pod("o", ebs("b")), "never"),
    "iSCSI target": (volume(iscsi={"iqn": "t"}), pod("o", volume(iscsi={"iqn": "t"})), "always"),
    "Ceph image": (rbd("a", "b"), pod("o", rbd("b", "c")), "always"),
    "other Ceph": (rbd("a"), pod("o", rbd("b")), "never"),
    "our anti-affinity": (apart(), pod("o"), "always"),
    "its anti-affinity": ({}, pod("o", apart()), "always"),
    "other labels": (apart(), pod("o", labels={}), "never"),
    "no selector": (apart(labelSelector=None), pod("o"), "never"),
    "no such topology": (apart(topologyKey="rack"), pod("o"), "never"),
    "other namespace": (apart(), pod("o", namespace="x"), "never"),
    "listed namespace": (apart(namespaces=["x"]), pod("o", namespace="x"), "always"),
    "unlisted namespace": (apart(namespaces=["x"]), pod("o"), "never"),
    "all namespaces": (apart(namespaceSelector={}), pod("o", namespace="x"), "always"),
    "some namespaces": (apart(namespaceSelector={"matchLabels": WEB}), pod("o"), "if proposed"),
    "spread": (spread(), pod("o"), "if proposed"),
    "soft spread": (spread(whenUnsatisfiable="ScheduleAnyway"), pod("o"), "never"),
    "spread of others": (spread(), pod("o", labels={}), "never"),
    "spread elsewhere": (spread(), pod("o", namespace="x"), "never"),
    "spread of one revision": (
        spread(labelSelector={}, matchLabelKeys=["app"]),
        pod("o", labels={"app": "old"}),
        "never",
    ),
}


@pytest.mark.parametrize(("spec", "other", "when"), CLASHES.values(), ids=CLASHES)
def test_a_pod_must_go_only_if_it_keeps_the_urgent_one_off_the_node(spec, other, when):
    def must_go(proposed):
        exclusive = frozenset({"default/mine"})
        return needs(spec, other, proposed=proposed, exclusive_claims=exclusive).must_go == {"o"}

    assert (must_go(()), must_go(["o"])) == (when == "always", when != "never")


@pytest.mark.parametrize(("limit", "must_go"), [(2, set()), (1, {"o"})])
def test_a_proposed_victim_with_a_volume_stays_one_near_the_volume_limit(limit, must_go):
    found = needs(claim("a"), pod("o", claim("b")), proposed=["o"], volume_limit=limit)
    assert found.must_go == must_go


def test_nobody_goes_if_a_pod_in_the_way_is_static():
    static = pod("o", port(), annotations={"kubernetes.io/config.mirror": "x"})
    assert needs({}, static).must_stay == {"o"}
    assert needs(port(), static) is None


def test_nobody_goes_if_kube_scheduler_has_a_reason_that_we_do_not_know():
    assert needs({}, pod("o"), proposed=["o"], cpus=3) == (set(), set())
    assert needs({}, pod("o"), proposed=["o"], cpus=4) is None
    assert needs({}, pod("o"), proposed=["gone"], cpus=4) == (set(), set())


def test_nobody_goes_from_a_node_that_has_just_been_cordoned():
    assert needs({}, pod("o"), node_spec={"unschedulable": True}) is None


def test_a_pod_that_satisfies_an_affinity_stays():
    near = affinity("podAffinity", {})
    others = pod("partner"), pod("stranger", namespace="x")
    assert needs(near, *others).must_stay == {"partner"}
    assert needs({}, *others, arriving=[pod("nominee", near)]).must_stay == {"partner"}
    both = affinity("podAffinity", {}, {"labelSelector": {"matchLabels": {"tier": "db"}}})
    assert needs(both, *others).must_stay == set()


def test_nobody_goes_for_a_pod_whose_last_partner_is_leaving():
    near = affinity("podAffinity", {})
    assert needs(near, pod("old", **TERMINATING)) is None
    assert needs(near, pod("old", **TERMINATING), pod("new")).must_stay == {"new"}


def test_pods_on_their_way_take_room_and_ports():
    # Only with them is there a reason for kube-scheduler's victim.
    coming = {"arriving": [pod("nominee")], "unlisted": [Counter(cpu=500)]}
    assert needs({}, pod("o"), proposed=["o"], cpus=6.4, **coming)
    assert needs({}, pod("o"), proposed=["o"], cpus=6.5, **coming) is None
    assert needs(port(), arriving=[pod("nominee", port(), nominated="n")]) is None


def test_a_nominee_that_kube_scheduler_has_not_counted_may_upset_a_spread():
    assert needs(spread(), arriving=[pod("nominee")]) is None
    assert needs(spread(), arriving=[pod("nominee", nominated="n")])


def test_a_pod_that_is_being_bound_may_upset_a_spread_if_kube_scheduler_wants_it_gone():
    binding = pod("binding", nominated="n")
    assert needs(spread(), arriving=[binding], proposed=["binding"]) is None


@pytest.mark.parametrize(
    ("spec", "zone", "waits"),
    [
        (apart(), "a", False),
        (apart(topologyKey="zone"), "a", True),
        (apart(topologyKey="zone"), "b", False),
        (spread(), "a", True),
        (spread(), "b", False),
        (claim("mine"), "b", True),
        (claim("ours"), "a", False),
    ],
)
def test_a_replica_waits_for_one_that_could_rule_it_out_from_another_node(spec, zone, waits):
    other = Unsettled(pod("first", spec), {"host": "m", "zone": zone})
    found = needs(spec, unsettled=[other], exclusive_claims=frozenset({"default/mine"}))
    assert (found is None) == waits
