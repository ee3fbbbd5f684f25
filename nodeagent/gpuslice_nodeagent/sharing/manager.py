"""Moves every card to its goal, and tells the kubelet, the Device and the Node the result."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import structlog
from msgspec.structs import replace
from prometheus_client import Gauge

from gpuslice.domain.inventory import Inventory, Mode, Offer, Part
from gpuslice.domain.sharing import annotations as nos
from gpuslice.domain.sharing.geometry import Profile
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.devices import DeviceError, inventory_of
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.objects import Device, Metadata
from gpuslice.kube.resources import DEVICES, NODES
from gpuslice.kube.salvage import decode_object
from gpuslice.runtime.process import run_together
from gpuslice_nodeagent.handover.controller import HandOverController
from gpuslice_nodeagent.hardware.mig import Instance, Mig
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointError
from gpuslice_nodeagent.kubelet.manager import PluginManager
from gpuslice_nodeagent.kubelet.pod_resources import PodResourcesError
from gpuslice_nodeagent.mps.tenants import warn_of_mixed_clients
from gpuslice_nodeagent.node.own_node import OwnNode
from gpuslice_nodeagent.node.state import StateFile
from gpuslice_nodeagent.pods.watch import NodePods
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.sharing.card import CardContext, CardController
from gpuslice_nodeagent.sharing.goals import assign, choose_goals, in_index_order, under_single
from gpuslice_nodeagent.sharing.modes import CardState, Goal
from gpuslice_nodeagent.sharing.nvidia_plugin import RestartError, restart_plugin
from gpuslice_nodeagent.sharing.offers import offers_of, parts_of
from gpuslice_nodeagent.sharing.plugin import PluginContext, serve_plugins
from gpuslice_nodeagent.sharing.problems import ProblemReporter, unmet_features
from gpuslice_nodeagent.sharing.source import ConfigSource
from gpuslice_nodeagent.sharing.usage import DeviceUsage

_RECONCILE_SECONDS = 1

_CARDS = Gauge("gpuslice_agent_cards", "Cards in each mode.", ["node", "mode"])

log = structlog.get_logger()


class _Saved(msgspec.Struct, frozen=True):
    cards: dict[str, CardState] = {}
    profiles: dict[str, tuple[Profile, ...]] = {}
    # The instances that there were when NVIDIA's plugin last started.
    announced: frozenset[str] | None = None
    # So that the node's labels hold still while the agent restarts.
    offers: tuple[Offer, ...] = ()


class SharingManager:
    def __init__(
        self,
        api: Api,
        settings: AgentSettings,
        *,
        mig: Mig,
        monitor: Monitor,
        node: OwnNode,
        pods: NodePods,
        plugins: PluginManager,
        events: EventRecorder,
        hand_over: HandOverController,
    ) -> None:
        self._api = api
        self._settings = settings
        self._monitor = monitor
        self._node = node
        self._pods = pods
        self._plugins = plugins
        self._events = events
        self._hand_over = hand_over
        self._source = ConfigSource(api, settings, hand_over.asked)
        self._usage = DeviceUsage(plugins.paths, pods)
        self._cards: dict[str, CardController] = {}
        self._plugin_context = PluginContext(self._cards, self._usage, self._source, hand_over)
        state_dir = settings.state_path
        assert state_dir is not None  # An agent that serves a kubelet has one.
        self._file = StateFile(state_dir, "sharing.json", node.name, _Saved)
        self._saved = self._file.load() or _Saved()
        self._context = CardContext(
            settings=settings,
            state_dir=state_dir,
            mig=mig,
            watchdog=monitor.watchdog,
            usage=self._usage,
            profiles=dict(self._saved.profiles),
            changed=self._publish,
            shows_draining=self._shows_draining,
        )
        self._parts: tuple[Part, ...] = ()
        self._observed = False
        self._restart: asyncio.Task[None] | None = None
        self._restart_error, self._next_restart = "", 0.0
        self._stall = ""
        self._problems = ProblemReporter(self._source, monitor, events)
        self._pods_warned: set[tuple[str, str]] = set()

    async def start(self) -> None:
        """Before the Device is published, so that it never shows a shared card as free."""
        await self._refresh_cards()
        if self._saved.announced is None:
            self._saved = replace(self._saved, announced=frozenset(self._instances()))
        self._publish()

    async def run(self) -> None:
        await run_together(
            self._source.run(),
            serve_plugins(self._plugin_context, self._plugins),
            self._keep_reconciling(),
            self._follow_health(),
            self._watch_mps_clients(),
        )

    async def watch_only(self) -> None:
        """Change no card, and still take one off sale when someone turns MIG on."""
        await run_together(self._keep_publishing(), self._watch_mps_clients())

    async def _watch_mps_clients(self) -> None:
        state, checkpoint = self._context.state_dir, self._plugins.paths.checkpoint
        await warn_of_mixed_clients(state, checkpoint, self._monitor, self._pods, self._events)

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(self._settings.scan_seconds)
            await self._refresh_cards()
            self._publish()

    async def _follow_health(self) -> None:
        """Apart from reconciling, which a hung driver stops."""
        async for inventory in self._monitor.latest.follow():
            for gpu in inventory.gpus:
                if gpu.uuid in self._cards:
                    self._cards[gpu.uuid].gpu = gpu
            self._list_units()

    async def _keep_reconciling(self) -> None:
        await self._pods.synced.wait()
        async with asyncio.TaskGroup() as self._background:
            while True:
                try:
                    if self._node.value:
                        await self._reconcile(self._node.value.metadata)
                    self._stall = ""
                except (
                    KubeError,
                    PodResourcesError,
                    CheckpointError,
                    msgspec.DecodeError,
                ) as error:
                    if str(error) != self._stall:
                        log.warning("no card changes mode for now", reason=str(error))
                    self._stall = str(error)
                await asyncio.sleep(min(_RECONCILE_SECONDS, self._settings.scan_seconds))

    async def _reconcile(self, node: Metadata) -> None:
        self._source.poll(node.labels)
        cards = await self._refresh_cards()
        partitioned = nos.is_partitioned(node.labels)
        plan, spec_error = node.annotations.get(nos.SPEC_PLAN, ""), ""
        spec: nos.Spec | None = None
        try:
            spec = _spec_for(node, len(cards)) if partitioned else {}
        except nos.AnnotationError as error:
            spec_error = f"{error}; correct or remove it"
        goals, warnings = self._goals(cards, spec, plan)
        self._problems.report(node, cards, [spec_error, self._restart_error], warnings)
        # A node that only sells slices never asks the kubelet.
        shares = any(goal.rule for goal in goals)
        if partitioned or shares or any(card.state != CardState() for card in cards):
            await self._usage.refresh()
            self._observed = True
            self._warn_pods(cards)
            await run_together(*(card.step(goal) for card, goal in zip(cards, goals, strict=True)))
        offers = offers_of(zip((card.state for card in cards), goals, strict=True))
        if offers != self._saved.offers:
            self._saved = replace(self._saved, offers=offers)
            self._monitor.amend("sharing", self._with_modes)
        self._publish()
        settled = all(card.settled for card in cards) and self._announced()
        finished = plan if settled else node.annotations.get(nos.STATUS_PLAN, "")
        report = _report(cards, goals) if partitioned else None
        # Annotations that another agent, such as nos's own, wrote are not ours to remove.
        ours = partitioned or nos.REPORT in node.annotations
        if ours and (patch := nos.status_patch(node.annotations, report, finished)):
            await self._api.patch(NODES, node.name, {"metadata": {"annotations": patch}})

    def _goals(
        self, cards: Sequence[CardController], spec: nos.Spec | None, plan: str
    ) -> tuple[list[Goal], list[str]]:
        """And what the config asks of this node in vain."""
        config, states = self._source.config, [(card.gpu, card.state) for card in cards]
        # Where NVIDIA's plugin advertises the instances, its own strategy names them.
        theirs = bool(self._settings.nvidia_plugin_label)
        strategy = None if theirs else config.flags.mig_strategy
        single, unnamed = under_single(strategy, states, spec or ())
        rules, unmatched = assign(config.rules, states, single)
        goals = choose_goals(states, rules, spec, plan, keep_mig=theirs, single=single)
        unmet = unmet_features(config.flags.features, self._hand_over.chosen)
        return goals, [*unnamed, *unmatched, *unmet]

    async def _refresh_cards(self) -> list[CardController]:
        gpus = in_index_order(self._monitor.inventory)
        for uuid in self._cards.keys() - {gpu.uuid for gpu in gpus}:
            del self._cards[uuid]
        for gpu in gpus:
            if gpu.uuid not in self._cards:
                state = self._saved.cards.get(gpu.uuid, CardState())
                self._cards[gpu.uuid] = CardController(gpu, state, self._context)
            self._cards[gpu.uuid].gpu = gpu
        cards = [self._cards[gpu.uuid] for gpu in gpus]
        for card in cards:
            await card.refresh()
        return cards

    def _publish(self) -> None:
        # A card that is away keeps its entry, since pods may still hold it.
        before = {uuid: (it.shown, it.units) for uuid, it in self._saved.cards.items()}
        states = self._saved.cards | {uuid: card.state for uuid, card in self._cards.items()}
        states = {uuid: state for uuid, state in states.items() if state != CardState()}
        self._saved = replace(self._saved, cards=states, profiles=dict(self._context.profiles))
        self._file.save(self._saved)
        after = {uuid: (it.shown, it.units) for uuid, it in states.items()}
        if not self._observed or before != after:
            self._parts = parts_of(states.values())
            self._monitor.amend("sharing", self._with_modes)
        self._hand_over.instances.set(self._instances())
        self._list_units()
        for mode in set(Mode) - {Mode.UNKNOWN}:
            count = sum(card.state.shown is mode for card in self._cards.values())
            _CARDS.labels(self._node.name, mode).set(count)

    def _list_units(self) -> None:
        # What pods hold stays healthy, or a restarted kubelet would reject them.
        held = self._usage.held()
        listed = defaultdict[str, dict[str, bool]](dict)
        for card in self._cards.values():
            well = card.gpu.healthy and not (card.trouble or card.why_unusable)
            for unit in card.state.units:
                for_sale = well and not self._hand_over.why_not(unit.device)
                listed[unit.resource][unit.id] = for_sale or unit.key in held
        self._plugin_context.listed.set(dict(listed))

    def _with_modes(self, inventory: Inventory) -> Inventory:
        states = self._saved.cards
        gpus = (
            replace(gpu, mode=states.get(gpu.uuid, CardState()).shown) for gpu in inventory.gpus
        )
        offers, parts = self._saved.offers, self._parts
        return replace(inventory, gpus=tuple(gpus), offers=offers, parts=parts)

    def _warn_pods(self, cards: Sequence[CardController]) -> None:
        live = self._pods.live.value
        due = {
            (uid, f"GPU {card.gpu.uuid} is out of service: {card.gpu.note}")
            for card in cards
            if not card.gpu.healthy
            for uid in self._usage.holders(card.state) & live.keys()
        }
        for uid, message in due - self._pods_warned:
            self._events.warn("Pod", live[uid].stored.metadata, "GpuUnhealthy", message)
        self._pods_warned = due

    async def _shows_draining(self, uuid: str) -> bool:
        """Whether the extender can know. Its holds and binds are timed from then."""
        found = await self._api.find(DEVICES, self._node.name)
        try:
            gpus = inventory_of(decode_object(found, Device)).gpus if found else ()
        except DeviceError:
            return False
        return any(gpu.uuid == uuid and gpu.mode is Mode.DRAINING for gpu in gpus)

    def _instances(self) -> dict[str, Instance]:
        return {uuid: it for card in self._cards.values() for uuid, it in card.instances.items()}

    def _announced(self) -> bool:
        """Whether NVIDIA's plugin, if it does the advertising, has been given its chance."""
        label = self._settings.nvidia_plugin_label
        instances = frozenset(self._hand_over.instances.value)
        if label is None or instances == self._saved.announced:
            return True
        if self._restart is None and time.monotonic() >= self._next_restart:
            self._restart = self._background.create_task(self._announce(label, instances))
        return bool(self._restart_error)

    async def _announce(self, label: str, instances: frozenset[str]) -> None:
        timeout = self._settings.nvidia_plugin_seconds
        try:
            await restart_plugin(self._api, self._node.name, label, timeout)
            self._saved, self._restart_error = replace(self._saved, announced=instances), ""
        except (RestartError, KubeError) as error:
            self._restart_error = f"NVIDIA's device plugin was not restarted: {error}"
            self._next_restart = time.monotonic() + 5 * timeout
        self._restart = None


def _spec_for(node: Metadata, cards: int) -> nos.Spec:
    spec, partitioning = nos.read_spec(node.annotations), node.labels[nos.PARTITIONING_LABEL]
    for index, pieces in spec.items():
        for profile in pieces:
            if index >= cards or not nos.allows(partitioning, profile):
                raise nos.AnnotationError(
                    f"the plan puts {profile} on GPU {index}, but this node has {cards} GPU(s) "
                    f"and is labelled for {partitioning}"
                )
    return spec


def _report(cards: Sequence[CardController], goals: Sequence[Goal]) -> nos.PartitionReport:
    shapes = tuple(dict.fromkeys(card.shape for card in cards))
    pairs = zip(cards, goals, strict=True)
    reports = (card.report(goal, shapes.index(card.shape)) for card, goal in pairs)
    return nos.PartitionReport(shapes=shapes, cards=tuple(reports))
