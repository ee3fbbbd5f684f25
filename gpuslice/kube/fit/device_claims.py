"""Whether a node has the devices for a pod's resource claims.

Devices are counted, by class and selector. Whatever is not read is taken to be met: constraints,
taints, counters that devices share, and selectors that `selects` cannot read.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product

from gpuslice.domain.device_selector import OPAQUE, device_value, selects
from gpuslice.domain.node_rules import NodeTraits
from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice.kube.dra import (
    Claimant,
    ClaimSpec,
    ClaimTemplate,
    DeviceClass,
    DeviceDetails,
    DeviceId,
    DeviceRequest,
    Reach,
    ResourceClaim,
    ResourceSlice,
)
from gpuslice.kube.objects import NodeSelector

# Kubernetes gives one claim at most 32 devices.
_MAX_DEVICES = 32
# Of the ways to choose among `firstAvailable` requests. With more, the claims count as met.
_MAX_CHOICES = 64
_MADE_FOR = "resource.kubernetes.io/pod-claim-name"


@dataclass(frozen=True, eq=False)
class _Device:
    id: DeviceId
    reach: Reach
    value: Mapping[str, object]
    is_shareable: bool


class _UnmetError(Exception):
    """Its text follows "the node"."""


class DeviceClaims:
    """A cluster's DRA objects."""

    def __init__(
        self,
        slices: Collection[ResourceSlice],
        classes: Iterable[DeviceClass],
        claims: Iterable[ResourceClaim],
        templates: Iterable[ClaimTemplate],
    ) -> None:
        self._classes = {it.metadata.name: it for it in classes}
        self._templates = {it.metadata.key: it for it in templates}
        self._claims = {it.metadata.key: it for it in claims}
        self._made = {
            (owner.uid, claim.metadata.annotations.get(_MADE_FOR)): claim
            for claim in self._claims.values()
            for owner in claim.metadata.owner_references
        }
        self._holders: dict[DeviceId, ResourceClaim] = {
            device: claim for claim in self._claims.values() for device in claim.held
        }
        # By node. Those that several nodes can use are under "".
        self._devices: dict[str, list[_Device]] = {}
        for device in _devices_of(slices):
            self._devices.setdefault(device.reach.node_name or "", []).append(device)

    def objection(
        self,
        claimant: Claimant,
        node: NodeTraits,
        others: Iterable[Claimant] = (),
        has_left: Callable[[str], bool] = lambda uid: False,
        elsewhere: Collection[str] = (),
    ) -> str | None:
        """What to say after "the node", if it rules the pod out.

        `others` come to the node too. `has_left` tells of a pod that is to be taken for gone.
        `elsewhere` has the keys of claims that will be allocated for another node.
        """
        try:
            own = dict(self._unallocated(claimant, node, "own"))
        except _UnmetError as unmet:
            return str(unmet)
        wanted: dict[object, tuple[str, ClaimSpec]] = {}
        for number, other in enumerate(it for it in others if not it.is_bound):
            with suppress(_UnmetError):
                wanted |= self._unallocated(other, node, number)
        for key, (name, spec) in own.items():
            wanted[key] = name, spec
            options = [
                [self._candidates(it, node, has_left, local=each not in elsewhere) for it in some]
                for each, (_, claim) in wanted.items()
                for some in claim.choices
            ]
            choices = list(islice(product(*options), _MAX_CHOICES + 1))
            if len(choices) <= _MAX_CHOICES and not any(map(_can_be_met, choices)):
                return f"has no free devices for the pod's claim {name}"
        return None

    def _unallocated(
        self, claimant: Claimant, node: NodeTraits, number: object
    ) -> Iterator[tuple[object, tuple[str, ClaimSpec]]]:
        """Pods that share a claim give it the same key."""
        for entry in claimant.claims:
            name, prefix = entry.name[:63], f"{claimant.pod.namespace}/"
            lacks, key = f"cannot meet the pod's claim {name}, as there is no", None
            if entry.resource_claim_name:
                if (claim := self._claims.get(key := prefix + entry.resource_claim_name)) is None:
                    raise _UnmetError(f"{lacks} ResourceClaim {entry.resource_claim_name[:253]}")
                if allocation := claim.status.allocation:
                    if not _matches(allocation.node_selector, node):
                        raise _UnmetError(f"cannot reach the devices of the pod's claim {name}")
                    continue
                spec = claim.spec
            elif made := self._made.get((claimant.pod.uid, entry.name)):
                spec = made.spec
            else:
                source = entry.resource_claim_template_name or ""
                if (template := self._templates.get(prefix + source)) is None:
                    raise _UnmetError(f"{lacks} ResourceClaimTemplate {source[:253]}")
                spec = template.spec.spec
            for request in (it for some in spec.choices for it in some):
                if request.device_class_name not in self._classes:
                    raise _UnmetError(f"{lacks} DeviceClass {request.device_class_name[:253]}")
            yield key or (number, entry.name), (name, spec)

    def _candidates(
        self,
        request: DeviceRequest,
        node: NodeTraits,
        has_left: Callable[[str], bool],
        *,
        local: bool,
    ) -> list[list[_Device]]:
        """For each device that the request takes, those that would do."""

        def is_free(device: _Device) -> bool:
            holder = self._holders.get(device.id)
            users = (holder and holder.status.reserved_for) or ()
            let_go = bool(users) and all(has_left(it.uid) for it in users)
            return holder is None or let_go or device.is_shareable

        rules = [*self._classes[request.device_class_name].spec.expressions, *request.expressions]
        near = [*self._devices.get(node.name, ())] if local else []
        near += (it for it in self._devices.get("", ()) if _matches(it.reach.node_selector, node))
        verdicts = {it: {selects(rule, it.value) for rule in rules} for it in near}
        suitable = [it for it in near if False not in verdicts[it]]
        if request.admin_access:
            return [] if len(suitable) >= request.count else [[]]
        free = list(filter(is_free, suitable))
        if request.allocation_mode == "All":
            sure = [it for it in suitable if None not in verdicts[it]]
            return [[it] if it in free else [] for it in sure] or [free]
        return [free] * request.count if request.count <= _MAX_DEVICES else [[]]


def _can_be_met(requests: Iterable[list[list[_Device]]]) -> bool:
    """A matching, by augmenting paths."""
    given: dict[_Device, list[_Device]] = {}

    def give(candidates: list[_Device], tried: set[_Device]) -> bool:
        for device in sorted(candidates, key=given.__contains__):
            if device.is_shareable:
                return True
            if device not in tried:
                tried.add(device)
                if device not in given or give(given[device], tried):
                    given[device] = candidates
                    return True
        return False

    return all(give(candidates, set()) for request in requests for candidates in request)


def _matches(selector: NodeSelector | None, node: NodeTraits) -> bool:
    return selector is None or any(it.matches(node) for it in selector.node_selector_terms or ())


def _devices_of(slices: Collection[ResourceSlice]) -> Iterator[_Device]:
    """Only a pool's newest slices count."""
    by_age = sorted(slices, key=lambda it: it.spec.pool.generation)
    newest = {(it.spec.driver, it.spec.pool.name): it.spec.pool.generation for it in by_age}
    for each in slices:
        spec = each.spec
        if spec.pool.generation == newest[spec.driver, spec.pool.name]:
            for device, details in each.devices():
                reach = details if details.node_name or details.node_selector else spec
                shareable = bool(details.allow_multiple_allocations)
                yield _Device(device, reach, _value_of(device.driver, details), shareable)


def _value_of(driver: str, details: DeviceDetails) -> Mapping[str, object]:
    attributes = {
        name: next((it for it in (each.string, each.number, each.flag) if it is not None), OPAQUE)
        for name, each in details.attributes.items()
    }
    capacity: dict[str, object] = dict.fromkeys(details.capacity, OPAQUE)
    for name, amount in details.capacity.items():
        with suppress(QuantityError):
            text = amount.get("value") if isinstance(amount, dict) else amount
            capacity[name] = parse_quantity(str(text))
    return device_value(driver, attributes, capacity)
