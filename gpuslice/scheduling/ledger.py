"""Who has what on every node.

Invariant: the ledger never makes a promise that takes a card past its capacity.

A pod has at most one claim, which only moves forward:

    held      we expect kube-scheduler to bind it here; dropped after a few seconds
    booked    a Binding was sent; dropped only on proof that it failed
    observed  the API server shows it bound; dropped when it is gone or finished

Observed claims are facts, and are counted even where they do not fit.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Demand
from gpuslice.domain.footprint import Footprint, footprint_of
from gpuslice.domain.inventory import NOTHING, Inventory, Share
from gpuslice.domain.koordinator_record import minor_key
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import Placement
from gpuslice.domain.refusal import Refusal
from gpuslice.scheduling.placer import Placer

# How many pods without a claim are remembered as learned.
MAX_LEARNED_UIDS = 100_000


class AlreadyBoundError(Exception):
    """The pod is bound, or a Binding for it may still land."""


@dataclass(slots=True)
class _Account:
    inventory: Inventory | None = None
    device_fault: str = ""
    allocatable: tuple[int, int] | None = None
    claims: dict[str, Footprint] = field(default_factory=dict)
    shares: dict[str, Share] = field(default_factory=dict)
    cpu_millis: int = 0
    ram_bytes: int = 0
    faults: dict[str, str] = field(default_factory=dict)

    def add(self, uid: str, claim: Footprint) -> None:
        self.claims[uid] = claim
        self.cpu_millis += claim.cpu_millis
        self.ram_bytes += claim.ram_bytes
        for card, share in claim.shares:
            self.shares[card] = self.shares.get(card, NOTHING) + share
        if claim.fault:
            self.faults[uid] = claim.fault

    def drop(self, uid: str) -> None:
        claim = self.claims.pop(uid)
        self.cpu_millis -= claim.cpu_millis
        self.ram_bytes -= claim.ram_bytes
        for card, share in claim.shares:
            self.shares[card] -= share
            if self.shares[card] == NOTHING:
                del self.shares[card]
        self.faults.pop(uid, None)

    def state(self, name: str) -> NodeState:
        cpu_millis, ram_bytes = self.allocatable or (0, 0)
        shares = self.shares
        return NodeState(
            name=name,
            inventory=self.inventory,
            used=tuple(
                shares.get(gpu.uuid, NOTHING) + shares.get(minor_key(gpu.minor), NOTHING)
                for gpu in (self.inventory.gpus if self.inventory else ())
            ),
            cpu_millis=cpu_millis,
            ram_bytes=ram_bytes,
            used_cpu_millis=self.cpu_millis,
            used_ram_bytes=self.ram_bytes,
            device_fault=self.device_fault,
            allocation_fault=next(iter(self.faults.values()), ""),
        )


class Ledger:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._accounts: dict[str, _Account] = {}
        self._node_of: dict[str, str] = {}
        self._hold_deadlines: dict[str, float] = {}
        self._booked: set[str] = set()
        self._stale: set[str] = set()
        self._roomier: set[str] = set()
        self._learned: OrderedDict[int, None] = OrderedDict()

    @property
    def placer(self) -> Placer:
        """The placer, brought up to date. Ask again after any change."""
        while self._stale:
            name = self._stale.pop()
            if self._accounts[name] == _Account():
                del self._accounts[name]
                self._placer.remove(name)
            else:
                self._placer.update(self._accounts[name].state(name))
        return self._placer

    @property
    def node_names(self) -> Iterable[str]:
        return self._accounts.keys()

    def footprints_on(self, node: str) -> Mapping[str, Footprint]:
        return self._accounts[node].claims if node in self._accounts else {}

    def is_booked(self, uid: str) -> bool:
        return uid in self._booked

    def take_roomier_nodes(self) -> set[str]:
        """The nodes that may have gained room since the last call."""
        roomier, self._roomier = self._roomier, set()
        return roomier

    def is_new(self, uid: str) -> bool:
        """Whether the packing policy has yet to learn from this pod."""
        return uid not in self._node_of and hash(uid) not in self._learned

    def learn(self, uid: str, demand: Demand, *, backlog: bool = False) -> None:
        """Tell the policy of a pod, before its first claim. Retries do not count again."""
        if demand.containers and self.is_new(uid):
            self._placer.learn(demand, backlog=backlog)
            self._learned[hash(uid)] = None
            if len(self._learned) > MAX_LEARNED_UIDS:
                self._learned.popitem(last=False)

    # What the API server shows.

    def set_inventory(self, node: str, inventory: Inventory | None, fault: str = "") -> None:
        account = self._edit(node)
        if (account.inventory, account.device_fault) != (inventory, fault):
            account.inventory, account.device_fault = inventory, fault
            self._roomier.add(node)

    def set_allocatable(self, node: str, cpu_millis_and_ram_bytes: tuple[int, int] | None) -> None:
        self._edit(node).allocatable = cpu_millis_and_ram_bytes

    def observe(self, uid: str, claim: Footprint) -> None:
        """A bound pod. The first readable allocation stands: an edit cannot move a container."""
        current = self._claim(uid)
        promised = uid in self._booked or uid in self._hold_deadlines
        if current and not promised and not current.fault:
            claim = replace(claim, shares=current.shares, fault="")
        self._booked.discard(uid)
        self._hold_deadlines.pop(uid, None)
        self._learned.pop(hash(uid), None)
        if claim != current:
            self._drop(uid)
            self._add(uid, claim)

    def forget(self, uid: str) -> None:
        """The pod is gone or finished."""
        self._learned.pop(hash(uid), None)
        self._drop(uid)

    # Our own promises.

    def hold(self, uid: str, demand: Demand, node: str, until: float) -> None:
        self.release_hold(uid)
        if uid not in self._node_of and not isinstance(self._promise(uid, demand, node), Refusal):
            self._hold_deadlines[uid] = until

    def release_hold(self, uid: str) -> None:
        if uid in self._hold_deadlines:
            self._drop(uid)

    def expire_holds(self, now: float) -> None:
        for uid in [uid for uid, until in self._hold_deadlines.items() if until <= now]:
            self._drop(uid)

    def book(self, uid: str, demand: Demand, node: str) -> Placement | Refusal:
        """Check the node afresh and keep the slices until `observe`, `forget` or `unbook`."""
        self.release_hold(uid)
        if uid in self._node_of:
            raise AlreadyBoundError
        outcome = self._promise(uid, demand, node)
        if not isinstance(outcome, Refusal):
            self._booked.add(uid)
        return outcome

    def unbook(self, uid: str) -> None:
        """The Binding is known to have failed."""
        if uid in self._booked:
            self._drop(uid)

    def _promise(self, uid: str, demand: Demand, node: str) -> Placement | Refusal:
        outcome = self.placer.place(demand, node)
        if not isinstance(outcome, Refusal):
            self._add(uid, footprint_of(node, demand, peak_shares(outcome)))
        return outcome

    def _claim(self, uid: str) -> Footprint | None:
        node = self._node_of.get(uid)
        return None if node is None else self._accounts[node].claims[uid]

    def _add(self, uid: str, claim: Footprint) -> None:
        self._node_of[uid] = claim.node
        self._edit(claim.node).add(uid, claim)

    def _drop(self, uid: str) -> None:
        self._booked.discard(uid)
        self._hold_deadlines.pop(uid, None)
        if (node := self._node_of.pop(uid, None)) is not None:
            self._edit(node).drop(uid)
            self._roomier.add(node)

    def _edit(self, node: str) -> _Account:
        self._stale.add(node)
        if node not in self._accounts:
            self._accounts[node] = _Account()
        return self._accounts[node]
