"""Every promise, summed by node.

Invariant: `grant` never takes a card past its capacity.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from math import inf
from typing import Any

from msgspec.structs import replace

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.demand import Demand, Partitions
from gpuslice.domain.footprint import Footprint, footprint_of
from gpuslice.domain.inventory import NOTHING, Gpu, Inventory, Share
from gpuslice.domain.koordinator_record import minor_key
from gpuslice.domain.node_state import NodeState
from gpuslice.domain.placement import Placement, SearchBudget
from gpuslice.domain.refusal import Refusal
from gpuslice.domain.sharing.charges import Rate, rate_on
from gpuslice.domain.steps import Steps
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.promise import MOVES, Promise, State

_NODES_PER_STEP = 50


@dataclass(slots=True)
class _Account:
    inventory: Inventory | None = None
    # Its cards, by each name that a record may give them.
    gpus: Mapping[str, Gpu] = field(default_factory=dict)
    # By resource, as they are asked for.
    rates: dict[str, Rate | None] = field(default_factory=dict, compare=False)
    device_fault: str = ""
    allocatable: tuple[int, int] | None = None
    labelled_isolation: str = ""
    promises: dict[str, Promise] = field(default_factory=dict)
    shares: dict[str, Share] = field(default_factory=dict)
    cpu_millis: int = 0
    ram_bytes: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    occupants: int = 0
    # The last change to the node, if that was a grant.
    last_grant: tuple[str, Demand, Placement] | None = None

    def copy(self) -> "_Account":
        other = copy(self)
        other.promises, other.shares = self.promises.copy(), self.shares.copy()
        other.faults = self.faults.copy()
        return other

    def add(self, uid: str, promise: Promise) -> None:
        self.promises[uid], footprint = promise, promise.footprint
        self.cpu_millis += footprint.cpu_millis
        self.ram_bytes += footprint.ram_bytes
        self.occupants += footprint.occupies_node
        for card, share in footprint.shares:
            self.shares[card] = self.shares.get(card, NOTHING) + share
        if footprint.fault:
            self.faults[uid] = footprint.fault

    def drop(self, uid: str) -> None:
        footprint = self.promises.pop(uid).footprint
        self.cpu_millis -= footprint.cpu_millis
        self.ram_bytes -= footprint.ram_bytes
        self.occupants -= footprint.occupies_node
        for card, share in footprint.shares:
            self.shares[card] -= share
            if self.shares[card] == NOTHING:
                del self.shares[card]
        self.faults.pop(uid, None)

    def state(self, name: str) -> NodeState:
        cpu_millis, ram_bytes = self.allocatable or (0, 0)
        shares, inventory = self.shares, self.inventory
        # The Device lags behind a pod's end, and knows nothing of a trial.
        if inventory and (gone := inventory.pods_over_grant.difference(self.promises)):
            inventory = inventory.without_excess_of(gone)
        gpus = inventory.gpus if inventory else ()
        used = [shares.get(gpu.uuid, NOTHING) for gpu in gpus]
        for card, gpu in enumerate(gpus) if shares.keys() - (it.uuid for it in gpus) else ():
            used[card] += shares.get(minor_key(gpu.minor), NOTHING)
        return NodeState(
            name=name,
            inventory=inventory,
            used=tuple(used),
            headroom=self._headroom(),
            cpu_millis=cpu_millis,
            ram_bytes=ram_bytes,
            used_cpu_millis=self.cpu_millis,
            used_ram_bytes=self.ram_bytes,
            occupants=self.occupants,
            device_fault=self.device_fault,
            allocation_fault=next(iter(self.faults.values()), ""),
            labelled_isolation=self.labelled_isolation,
        )

    def unbound_compute(self) -> int:
        free = {it.uuid: it.core for it in self.gpus.values() if it.in_service}
        for promise in self.promises.values():
            for card, share in promise.footprint.shares if promise.state is State.BOUND else ():
                free[card] = max(free.get(card, 0) - share.core, 0)
        return sum(free.values())

    def _headroom(self) -> dict[str, int]:
        some = [it.footprint for it in self.promises.values() if it.footprint.memory_limit]
        gpus = self.inventory.gpus if some and self.inventory else ()
        return {gpu.uuid: sum(it.headroom_on(gpu) for it in some) for gpu in gpus}


_EMPTY = _Account()


@dataclass(slots=True)
class Trial:
    """The changes made inside one `what_if`."""

    # What each pod that was touched had before.
    before: dict[str, Promise | None] = field(default_factory=dict)
    committed: bool = False

    def commit(self) -> None:
        self.committed = True


class Ledger:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._accounts: dict[str, _Account] = {}
        # The accounts that no fork shares. Any other is copied before it is changed.
        self._own: set[str] = set()
        self._promises: dict[str, Promise] = {}
        self._by_state: dict[State, dict[str, Promise]] = {state: {} for state in State}
        # The nodes that may have gained room, oldest first. Whoever offers that room removes them.
        self.roomier: dict[str, None] = {}
        # Grows whenever one does.
        self.room_version = 0
        # Grows whenever a promise changes, outside a trial.
        self.version = 0
        # The pods whose promises or cards have changed. Whoever keeps sums of them removes them.
        self.touched: set[str] = set()
        # The bound pods that are terminating, or are about to be evicted.
        self.leaving: dict[str, Promise] = {}
        # By node: the pods that its Device shows to be bursting.
        self.bursts: dict[str, set[str]] = {}
        # Of the bound pods, and of the room that is kept for lost members.
        self._by_priority = Counter[int]()
        self._stale: set[str] = set()
        # For `unbound_compute`, with the nodes to count again.
        self._unbound_on: dict[str, int] = {}
        self._unbound_in_all, self._rebound = 0, set[str]()
        self._trials: list[Trial] = []

    def fork(self) -> "Ledger":
        """A copy for a search, which the cluster's changes do not reach."""
        other = Ledger(self.placer.fork())
        other._accounts, self._own = self._accounts.copy(), set()
        other._promises = self._promises.copy()
        other._by_state = {state: it.copy() for state, it in self._by_state.items()}
        other.leaving, other._by_priority = self.leaving.copy(), self._by_priority.copy()
        other.bursts, other._rebound = self.bursts.copy(), set(self._accounts)
        return other

    @property
    def placer(self) -> Placer:
        """The placer, brought up to date. Ask again after any change."""
        if self._stale:
            self.refresh(len(self._stale))
        return self._placer

    def refresh(self, most: int) -> bool:
        """Bring this many nodes up to date in the placer. True if that was all of them."""
        for _ in range(min(most, len(self._stale))):
            name = self._stale.pop()
            if self._accounts[name] == _EMPTY:
                del self._accounts[name]
                self._own.discard(name)
                self._placer.remove(name)
            else:
                self._placer.update(self._accounts[name].state(name))
        return not self._stale

    def refreshing(self) -> Steps[None]:
        while not self.refresh(_NODES_PER_STEP):
            yield

    def learn(self, demand: Demand, *, backlog: bool = False) -> None:
        self._placer.learn(demand, backlog=backlog)

    def get(self, uid: str) -> Promise | None:
        return self._promises.get(uid)

    def may_be_bound(self, uid: str) -> bool:
        return uid in self._promises and self._promises[uid].may_be_bound

    def has_room(self, uid: str) -> bool:
        """Whether the pod has any promise but a reservation, beside which it still looks."""
        return uid in self._promises and not self._promises[uid].reserved

    def in_state(self, state: State) -> Mapping[str, Promise]:
        return self._by_state[state]

    def kept(self) -> Iterator[tuple[str, Promise]]:
        """The promises of room that pods were evicted from, or that wait for a replacement."""
        for state in (State.NOMINATED, State.AWAITED, State.VACATED):
            for uid, promise in self._by_state[state].items():
                if state is not State.NOMINATED or (promise.preempted and not promise.reserved):
                    yield uid, promise

    def closed_nodes(self) -> set[str]:
        """Those that take only the pods for which they keep room."""
        waiting = (self._by_state[state].values() for state in (State.NOMINATED, State.HELD))
        return {it.node for some in waiting for it in some if it.closes_node}

    def promises_on(self, node: str) -> Mapping[str, Promise]:
        return self._accounts[node].promises if node in self._accounts else {}

    def is_occupied(self, node: str) -> bool:
        """By a pod that has slices there, or has been promised some."""
        return node in self._accounts and self._accounts[node].occupants > 0

    def footprints_on(self, node: str) -> dict[str, Footprint]:
        return {uid: promise.footprint for uid, promise in self.promises_on(node).items()}

    def is_on_its_way_out(self, uid: str, now: float) -> bool:
        """Whether a plan may count on its going. One that is overdue keeps its room."""
        promise = self.leaving.get(uid)
        return promise is not None and now < (promise.leaves_by or now)

    def any_pod_below(self, priority: int) -> bool:
        return self.lowest_priority < priority

    @property
    def lowest_priority(self) -> float:
        """Of the bound pods and the lost members."""
        return min(self._by_priority, default=inf)

    def gpu(self, node: str, card: str) -> Gpu | None:
        return self._accounts[node].gpus.get(card) if node in self._accounts else None

    def rates(self, node: str, partitions: Partitions) -> dict[str, Rate]:
        """Of those that are part of one of the node's cards."""
        account = self._accounts.get(node) if partitions else None
        if account is None:
            return {}
        for resource in dict(partitions).keys() - account.rates.keys():
            account.rates[resource] = rate_on(account.inventory, resource)
        return {it: rate for it, _ in partitions if (rate := account.rates[it])}

    def gained_room(self, node: str) -> None:
        self.roomier[node] = None
        self.room_version += 1

    def set_inventory(self, node: str, inventory: Inventory | None, fault: str = "") -> None:
        account = self._accounts.get(node) or _Account()
        if (account.inventory, account.device_fault) != (inventory, fault):
            account = self._edit(node)
            account.inventory, account.device_fault, account.rates = inventory, fault, {}
            gpus = reversed(inventory.gpus if inventory else ())
            account.gpus = {key: it for it in gpus for key in (it.uuid, minor_key(it.minor))}
            self.bursts.pop(node, None)
            if inventory and (bursting := inventory.bursting_pods):
                self.bursts[node] = bursting
            self.touched.update(account.promises)
            self._rebound.add(node)
            self.gained_room(node)

    def set_allocatable(self, node: str, cpu_millis_and_ram_bytes: tuple[int, int] | None) -> None:
        if (self._accounts.get(node) or _Account()).allocatable != cpu_millis_and_ram_bytes:
            self._edit(node).allocatable = cpu_millis_and_ram_bytes
            self.gained_room(node)

    def set_labelled_isolation(self, node: str, provider: str) -> None:
        if (self._accounts.get(node) or _Account()).labelled_isolation != provider:
            self._edit(node).labelled_isolation = provider
            self.gained_room(node)

    def grant(
        self,
        uid: str,
        demand: Demand,
        node: str,
        state: State,
        *,
        budget: SearchBudget | None = None,
        objection: Callable[[Footprint], Refusal | None] | None = None,
        **details: Any,
    ) -> Placement | Refusal:
        """Promise slices to a pod that has no promise, if the node has room for them."""
        outcome = self.placer.place(demand, node, budget)
        if isinstance(outcome, Refusal):
            return outcome
        footprint = footprint_of(node, demand, peak_shares(outcome))
        if refusal := objection and objection(footprint):
            return refusal
        self.put(uid, Promise(state=state, footprint=footprint, **details))
        self._owned(node).last_grant = uid, demand, outcome
        return outcome

    def unbound_compute(self) -> int:
        """In percent of a card: what no bound pod has. No plan without victims finds more."""
        while self._rebound:
            node = self._rebound.pop()
            free = self._accounts[node].unbound_compute() if node in self._accounts else 0
            self._unbound_in_all += free - self._unbound_on.pop(node, 0)
            self._unbound_on |= {node: free} if free else {}
        return self._unbound_in_all

    def has_room_for(self, footprint: Footprint) -> bool:
        """Whether a promise that is in the ledger can be kept, beside all the others."""
        node, cards = self._accounts[footprint.node].state(footprint.node), dict(footprint.shares)
        usable = sum(
            gpu.uuid in cards and gpu.in_service and NOTHING.within(node.free(card))
            for card, gpu in enumerate(node.gpus)
        )
        return usable == len(cards) and not (cards and node.allocation_fault)

    def has_host_for(self, footprint: Footprint) -> bool:
        """The same of its CPU and RAM."""
        account = self._accounts[footprint.node]
        cpu_millis, ram_bytes = account.allocatable or (0, 0)
        return not (
            (footprint.cpu_millis and 0 < cpu_millis < account.cpu_millis)
            or (footprint.ram_bytes and 0 < ram_bytes < account.ram_bytes)
        )

    def untouched_grant(self, uid: str, demand: Demand, node: str) -> Placement | None:
        """What `grant` gave this pod, if nothing on the node has changed since."""
        last = self._accounts[node].last_grant if node in self._accounts else None
        return last[2] if last and last[:2] == (uid, demand) else None

    def amend(self, uid: str, **changes: object) -> None:
        promise = self.get(uid)
        assert promise
        self.put(uid, replace(promise, **changes))

    def close(self, key: str, node: str, cards: Iterable[str]) -> None:
        """In a trial: let nothing be placed on these cards, until `key` is dropped."""
        gpus = filter(None, (self.gpu(node, card) for card in cards))
        footprint = Footprint(node=node, shares=tuple((it.uuid, it.capacity) for it in gpus))
        self.put(key, Promise(state=State.CLOSED, footprint=footprint, charged=False))

    def drop(self, uid: str) -> None:
        if self.get(uid):
            self.put(uid, None)

    def drop_reservation(self, uid: str) -> None:
        """Any other promise stays."""
        if not self.has_room(uid):
            self.drop(uid)

    def put(self, uid: str, promise: Promise | None) -> None:
        old = self.get(uid)
        move = old.state if old else None, promise.state if promise else None
        assert move[1] in MOVES[move[0]], move
        self._write(uid, promise)
        self._record(uid, old)

    @contextmanager
    def what_if(self) -> Iterator[Trial]:
        """Every promise made or dropped inside is undone, unless the trial is committed."""
        trial = Trial()
        self._trials.append(trial)
        try:
            yield trial
        finally:
            self._trials.pop()
            for uid, old in trial.before.items():
                (self._record if trial.committed else self._write)(uid, old)

    def undoing(self, trial: Trial) -> Steps[None]:
        """As the end of its `what_if` would, for a trial too large to undo at once."""
        while trial.before:
            self._write(*trial.before.popitem())
            yield

    def _record(self, uid: str, old: Promise | None) -> None:
        if self._trials:
            self._trials[-1].before.setdefault(uid, old)
        elif old != (new := self.get(uid)):
            self.version += 1
            after = new and (new.footprint, new.closes_node)
            if old and after != (old.footprint, old.closes_node):
                self.gained_room(old.node)

    def _write(self, uid: str, promise: Promise | None) -> None:
        self.touched.add(uid)
        self.leaving.pop(uid, None)
        if old := self._promises.pop(uid, None):
            del self._by_state[old.state][uid]
        if old and promise and old.footprint == promise.footprint:
            self._owned(old.node).promises[uid] = promise
        else:
            if old:
                self._edit(old.node).drop(uid)
            if promise:
                self._edit(promise.node).add(uid, promise)
        for each, change in ((old, -1), (promise, 1)):
            if each and each.state in (State.BOUND, State.VACATED):
                self._rebound.add(each.node)
                self._by_priority[each.priority] += change
                if not self._by_priority[each.priority]:
                    del self._by_priority[each.priority]
        if promise:
            self._promises[uid] = self._by_state[promise.state][uid] = promise
            if promise.leaves_by is not None:
                self.leaving[uid] = promise

    def _edit(self, node: str) -> _Account:
        self._stale.add(node)
        account = self._owned(node)
        account.last_grant = None
        return account

    def _owned(self, node: str) -> _Account:
        if node not in self._own:
            self._own.add(node)
            shared = self._accounts.get(node)
            self._accounts[node] = shared.copy() if shared else _Account()
        return self._accounts[node]
