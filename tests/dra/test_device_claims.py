"""Reading ResourceSlices, selectors and claims."""

from fractions import Fraction

import pytest

from gpuslice.domain.device_selector import OPAQUE, device_value, selects
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.kube import dra
from gpuslice.kube.fit.device_claims import DeviceClaims
from gpuslice.kube.objects import Metadata
from tests.build import decode
from tests.dra.objects import (
    NETWORK,
    NVIDIA,
    allocation,
    claim,
    device,
    device_class,
    request,
    resource_slice,
    template,
)

OWN = f"device.attributes['{NETWORK}']"
FAST = f"{OWN}.speed >= 400"
NICS = resource_slice("a", NETWORK, device("fast", speed=400), device("slow", speed=100))
NO_DEVICES = "has no free devices for the pod's claim nic"


@pytest.mark.parametrize("nested", [False, True])
def test_a_card_is_known_by_its_own_uuid_or_as_an_instances_parent(nested):
    devices = [
        device("gpu-0", type="gpu", uuid="GPU-a"),
        device("gpu-1-mig-1g10gb-19-0", type="mig", uuid="MIG-x", parentUUID="GPU-b"),
        device("qualified", **{f"{NVIDIA}/uuid": "GPU-c"}),
        device("channel-0", type="channel", id=0),
        device("nic", nearestGpu="GPU-d"),
    ]
    if nested:
        devices = [{"name": each.pop("name"), "basic": each} for each in devices]
    published = decode(resource_slice("a", NVIDIA, *devices), dra.ResourceSlice)
    assert [uuid for _, uuid in published.cards()] == ["GPU-a", "GPU-b", "GPU-c"]


@pytest.mark.parametrize(
    ("expression", "verdict"),
    [
        (f"device.driver == '{NETWORK}' &&\n {OWN}.rdma // of course", True),
        (f'!{OWN}.rdma || {OWN}["model"] != "CX7 && !"', False),
        (f"{OWN}.model.lowerAscii().startsWith('cx') && {OWN}.speed in [200, 400]", True),
        ("device.attributes['resource.kubernetes.io'].pcieRoot == 'pci0000:01'", False),
        (f"device.capacity['{NETWORK}'].memory.compareTo(quantity('2Ki')) >= 0", False),
        (f"has({OWN}.absent) || 'rdma' in device.attributes['other.example.com']", False),
        (f"!({OWN}.absent == 1)", False),
        (f"{OWN}.absent == 1 || true", True),
        (f"{OWN}.model.matches('^CX')", None),
        (f"{OWN}.model.matches('^CX') && device.driver == 'other'", False),
        (f"{OWN}.firmware.isGreaterThan(semver('1.0.0'))", None),
        (f"{OWN}.rdma ? true : false", None),
        (f"{OWN}.speed > 'text'", None),
        ("device.allowMultipleAllocations", None),
        ("__import__('os')", None),
        pytest.param("(" * 5000 + "true" + ")" * 5000, None, id="deep"),
        pytest.param("!" * 10_000 + "true", None, id="long"),
    ],
)
def test_selectors(expression, verdict):
    attributes = {"rdma": True, "model": "CX7 && !", "speed": 400, "firmware": OPAQUE}
    attributes["resource.kubernetes.io/pcieRoot"] = "pci0000:00"
    value = device_value(NETWORK, attributes, {"memory": Fraction(1024)})
    assert selects(expression, value) is verdict


def objection(*objects, node="a", others=0, shared=False, slices=(NICS,), **details):
    """To a pod that uses the template or the claim `c`, beside some more like it."""

    def of_kind(kind, shape):
        some = (it for it in (device_class(NETWORK), *slices, *objects) if it["kind"] == kind)
        space = {"namespace": "team"} if "Claim" in kind else {}
        return [decode(it | {"metadata": it["metadata"] | space}, shape) for it in some]

    claims = DeviceClaims(
        of_kind("ResourceSlice", dra.ResourceSlice),
        of_kind("DeviceClass", dra.DeviceClass),
        of_kind("ResourceClaim", dra.ResourceClaim),
        of_kind("ResourceClaimTemplate", dra.ClaimTemplate),
    )
    source = "resource_claim_name" if shared else "resource_claim_template_name"
    pod = dra.Claimant(Metadata(namespace="team"), [dra.PodClaim(name="nic", **{source: "c"})])
    return claims.objection(pod, NodeTraits(name=node), [pod] * others, **details)


def test_what_a_claim_names_must_exist():
    assert objection().endswith("there is no ResourceClaimTemplate c")
    assert objection(shared=True).endswith("there is no ResourceClaim c")
    assert objection(template("c", request(of=NVIDIA))).endswith(f"no DeviceClass {NVIDIA}")


def test_devices_are_counted():
    one = template("c", request())
    assert [objection(one, others=count) for count in (0, 1, 2)] == [None, None, NO_DEVICES]
    assert objection(one, node="b") == NO_DEVICES
    assert objection(template("c", request(count=10**9))) == NO_DEVICES
    assert objection(template("c", request(FAST)), others=1) == NO_DEVICES
    assert objection(template("c", request(), request(FAST))) is None
    either = {"firstAvailable": [request(count=3)["exactly"], request(FAST)["exactly"]]}
    assert objection(template("c", either)) is None
    assert objection(template("c", request(count=3)["exactly"])) == NO_DEVICES  # As in v1beta1.
    assert objection(one, slices=[NICS, resource_slice("a", NETWORK, generation=2)]) == NO_DEVICES


def test_allocated_devices_are_taken_until_their_pods_leave():
    status = {"allocation": allocation("a", NETWORK, "fast"), "reservedFor": [{"uid": "old"}]}
    held = claim("c", request()) | {"status": status}
    assert objection(held, template("c", request(FAST))) == NO_DEVICES
    assert objection(held, template("c", request(allocationMode="All"))) == NO_DEVICES
    assert objection(held, template("c", request(FAST, adminAccess=True))) is None
    assert objection(held, template("c", request(FAST)), has_left="old".__eq__) is None
    assert objection(held, shared=True) is None
    assert "cannot reach" in objection(held, shared=True, node="b")


def test_pods_that_share_a_claim_share_its_devices_and_its_node():
    assert objection(claim("c", request(FAST)), shared=True, others=3) is None
    assert objection(claim("c", request()), shared=True, elsewhere=["team/c"]) == NO_DEVICES
