"""Dynamic resource allocation's objects, in each version that clusters from 1.31 serve."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api
from gpuslice.kube.objects import Fields, KubeObject, Metadata, NodeSelector
from gpuslice.kube.optional import is_served
from gpuslice.kube.resources import Resource
from gpuslice.kube.salvage import decode_object

GROUP = "resource.k8s.io"
SLICES, CLASSES = "resourceslices", "deviceclasses"
CLAIMS, TEMPLATES = "resourceclaims", "resourceclaimtemplates"
KINDS = frozenset({SLICES, CLASSES, CLAIMS, TEMPLATES})
# Begins the note of a card that the agent keeps off sale for that reason. The name follows.
LEFT_TO_DRIVER = "it is left to the DRA driver "
# Of Kubernetes 1.34, 1.33, 1.32 and 1.31. Before 1.34, none is served unless it is turned on.
_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")
# NVIDIA's driver names a card by the first, and a MIG instance's card by the second.
_CARD_ATTRIBUTES = ("uuid", "parentUUID")


class DeviceId(msgspec.Struct, frozen=True, order=True):
    driver: str = ""
    pool: str = ""
    device: str = ""


class PodClaim(Fields):
    """An entry of a pod's `resourceClaims`."""

    name: str = ""
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class Claimant(NamedTuple):
    pod: Metadata
    claims: Sequence[PodClaim]
    # Whether it is on its node already, and so has its devices.
    is_bound: bool = False


class Attribute(Fields):
    string: str | None = None
    number: int | None = msgspec.field(default=None, name="int")
    flag: bool | None = msgspec.field(default=None, name="bool")


class Reach(Fields):
    """The nodes that can use a device."""

    node_name: str | None = None
    node_selector: NodeSelector | None = None
    all_nodes: bool | None = None


class DeviceDetails(Reach):
    attributes: dict[str, Attribute] = {}
    # A quantity in v1alpha3, and later an object with a `value`.
    capacity: dict[str, Any] = {}
    allow_multiple_allocations: bool | None = None


class _Device(DeviceDetails):
    name: str = ""
    # Before v1beta2, the details are in here.
    basic: DeviceDetails | None = None


class _Pool(Fields):
    name: str = ""
    generation: int = 0


class _SliceSpec(Reach):
    driver: str = ""
    pool: _Pool = msgspec.field(default_factory=_Pool)
    devices: list[_Device] | None = None


class ResourceSlice(KubeObject):
    spec: _SliceSpec = msgspec.field(default_factory=_SliceSpec)

    def devices(self) -> Iterator[tuple[DeviceId, DeviceDetails]]:
        for device in self.spec.devices or ():
            yield (
                DeviceId(self.spec.driver, self.spec.pool.name, device.name),
                device.basic or device,
            )

    def cards(self) -> Iterator[tuple[DeviceId, str]]:
        """Each device that is a card or a part of one, with that card's UUID."""
        for device, details in self.devices():
            for name, attribute in details.attributes.items():
                uuid = attribute.string or ""
                if name.rpartition("/")[2] in _CARD_ATTRIBUTES and uuid.startswith("GPU-"):
                    yield device, uuid


class _Cel(Fields):
    expression: str = ""


class _Selector(Fields):
    cel: _Cel = msgspec.field(default_factory=_Cel)


class _Selecting(Fields):
    selectors: list[_Selector] | None = None

    @property
    def expressions(self) -> list[str]:
        return [each.cel.expression for each in self.selectors or ()]


class DeviceClass(KubeObject):
    spec: _Selecting = msgspec.field(default_factory=_Selecting)


class DeviceRequest(_Selecting):
    device_class_name: str = ""
    allocation_mode: str = ""
    count: int = 1
    admin_access: bool | None = None


class _Request(DeviceRequest):
    # Before v1beta2, its fields are the request's own.
    exactly: DeviceRequest | None = None
    first_available: list[DeviceRequest] | None = None


class _Requests(Fields):
    requests: list[_Request] | None = None


class ClaimSpec(Fields):
    devices: _Requests = msgspec.field(default_factory=_Requests)

    @property
    def choices(self) -> list[list[DeviceRequest]]:
        """One request of each list must be met."""
        return [it.first_available or [it.exactly or it] for it in self.devices.requests or ()]


class _Result(Fields):
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool | None = None


class _Results(Fields):
    results: list[_Result] | None = None


class _Allocation(Fields):
    devices: _Results = msgspec.field(default_factory=_Results)
    node_selector: NodeSelector | None = None


class _Consumer(Fields):
    uid: str = ""


class _ClaimStatus(Fields):
    allocation: _Allocation | None = None
    reserved_for: list[_Consumer] | None = None


class ResourceClaim(KubeObject):
    spec: ClaimSpec = msgspec.field(default_factory=ClaimSpec)
    status: _ClaimStatus = msgspec.field(default_factory=_ClaimStatus)

    @property
    def held(self) -> set[DeviceId]:
        """Access for monitoring holds nothing."""
        results = self.status.allocation and self.status.allocation.devices.results
        return {
            DeviceId(it.driver, it.pool, it.device) for it in results or () if not it.admin_access
        }


class _TemplateSpec(Fields):
    spec: ClaimSpec = msgspec.field(default_factory=ClaimSpec)


class ClaimTemplate(KubeObject):
    spec: _TemplateSpec = msgspec.field(default_factory=_TemplateSpec)


async def served_prefix(api: Api) -> str | None:
    """The path of the newest version that the cluster serves, if any."""
    for version in _VERSIONS:
        if await is_served(api, Resource(prefix := f"/apis/{GROUP}/{version}", SLICES)):
            return prefix
    return None


async def find_claim_spec(api: Api, prefix: str, claim: PodClaim, namespace: str) -> ClaimSpec:
    """Empty if the claim or its template does not exist."""
    name = claim.resource_claim_name or claim.resource_claim_template_name or ""
    resource = Resource(prefix, CLAIMS if claim.resource_claim_name else TEMPLATES)
    body = (is_name(name) and await api.find(resource, name, namespace)) or b"{}"
    if claim.resource_claim_name:
        return decode_object(body, ResourceClaim).spec
    return decode_object(body, ClaimTemplate).spec.spec
