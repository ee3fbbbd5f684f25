"""Keeps the hand-over in step with the host, and takes cards that it cannot attach off sale."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import structlog
from msgspec import structs

from gpuslice.domain.attachment import NOT_ATTACHABLE, Attachment
from gpuslice.domain.inventory import Gpu, Inventory, Mode
from gpuslice.runtime.process import run_together
from gpuslice_nodeagent.handover import cdi
from gpuslice_nodeagent.handover.choice import (
    SPEC_FIX,
    HostFacts,
    Method,
    as_asked,
    assuming,
    choose,
    describe,
)
from gpuslice_nodeagent.handover.edits import card_nodes
from gpuslice_nodeagent.hardware.mig import Instance
from gpuslice_nodeagent.host.device_nodes import CONTROL, CONTROL_NODES, UVM, DeviceNodes
from gpuslice_nodeagent.host.driver import Driver, find_driver, is_injected
from gpuslice_nodeagent.host.root import HostError, Root
from gpuslice_nodeagent.host.runtime import ask_runtime
from gpuslice_nodeagent.host.toolkit import find_toolkit
from gpuslice_nodeagent.inventory.monitor import Monitor, out_of_service
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.plugin import Refused
from gpuslice_nodeagent.node.latest import Latest, follow_any
from gpuslice_nodeagent.settings.agent import AgentSettings
from gpuslice_nodeagent.settings.handover import CDI_STRATEGIES, Platform

log = structlog.get_logger()


class HandOverController:
    def __init__(self, settings: AgentSettings, paths: KubeletPaths, monitor: Monitor) -> None:
        self.asked = Latest(settings.hand_over)
        """By the flags and the sharing config."""
        self.instances = Latest[Mapping[str, Instance]]({})
        self._settings = settings
        self._paths = paths
        self._monitor = monitor
        self._sees_host = settings.host_root is not None
        self._host = Root((settings.host_root or Path("/")).absolute())
        self._injects = is_injected(self._host)
        self._spec = cdi.OwnSpec(self._host)
        self._device_nodes = DeviceNodes(self._host)
        self._refreshing = asyncio.Lock()
        self._facts = HostFacts()
        self._method = Method()
        self._attachment = Attachment()
        # What the agent's own spec can attach, and the device nodes that the host has.
        self._in_spec: frozenset[str] = frozenset()
        self._nodes: frozenset[str] = frozenset()

    @property
    def chosen(self) -> Method:
        return self._method if self._sees_host else as_asked(self.asked.value)

    def control_nodes(self) -> list[str]:
        if self._sees_host:
            return [path for path in CONTROL_NODES if path in self._nodes]
        # In a container, the driver's nodes are in our own /dev and not under the host's root.
        roots = (self.chosen.dev_root, Path("/"))
        return [path for path in CONTROL_NODES if any((root / path).exists() for root in roots)]

    def why_not(self, uuid: str) -> str:
        """Why a container could not be given this card or MIG instance now."""
        if self._attachment.problem or not self._method.has_own_spec or uuid in self._in_spec:
            return self._attachment.problem
        cause = f" ({self._spec.error})" if self._spec.error else ""
        return f"the CDI spec does not have it{cause}; {SPEC_FIX}"

    async def run(self) -> None:
        await run_together(self._poll(), self._follow())

    async def refresh(self) -> None:
        async with self._refreshing:
            attachment = await self._choose() if self._sees_host else Attachment()
            if self._paths.registration.exists() and not self._paths.pod_resources.exists():
                problem = (
                    f"the kubelet has no {self._paths.pod_resources}, which says whom a card is "
                    "for; set the chart's agent.kubeletDir to the kubelet's --root-dir"
                )
                attachment = structs.replace(attachment, problem=problem)
            if attachment != self._attachment:
                log.info("hand-over chosen", **structs.asdict(attachment))
            self._attachment = attachment
            self._monitor.amend("hand-over", self._with_attachment)
            lacking = (
                it for it in self.instances.value if not attachment.problem and self.why_not(it)
            )
            self._monitor.report(
                "instances", (f"{it} {NOT_ATTACHABLE}: {self.why_not(it)}" for it in lacking)
            )

    async def before_start(self, uuids: Iterable[str]) -> None:
        """An instance may be seconds old, and a container's restart may follow a new driver."""
        if not self._sees_host:
            return
        await self.refresh()
        gpus = {gpu.uuid: gpu for gpu in self._monitor.inventory.gpus}
        for uuid in uuids:
            if reason := self._why_not_card(gpus[uuid]) if uuid in gpus else self.why_not(uuid):
                raise Refused(f"{uuid} {NOT_ATTACHABLE}: {reason}")

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._settings.scan_seconds)
            await self.refresh()

    async def _follow(self) -> None:
        async for _ in follow_any(self.asked, self.instances, self._monitor.latest):
            await self.refresh()

    async def _choose(self) -> Attachment:
        try:
            self._facts = facts = await self._survey(self._host)
        except HostError as error:
            return describe(str(error), self._facts)
        choice = choose(self.asked.value, facts)
        if isinstance(choice, Method):
            await self._prepare(choice)
            if choice.has_own_spec and self._spec.error and not self._in_spec:
                choice = choose(self.asked.value, replace(facts, spec_error=self._spec.error))
        if isinstance(choice, Method):
            self._method = choice
        return describe(choice, facts)

    async def _survey(self, host: Root) -> HostFacts:
        platform, asked, toolkit = self._settings.platform, self.asked.value, find_toolkit(host)
        runtime = await ask_runtime(host) if platform is Platform.AUTO else None
        facts = HostFacts(
            # A runtime that restarts is silent for a moment.
            runtime=runtime or self._facts.runtime,
            toolkit=toolkit,
            driver=find_driver(host, toolkit) or Driver(),
            injects=self._injects,
            has_asked_kind=bool(asked.strategies & CDI_STRATEGIES)
            and cdi.has_spec(host, asked.cdi_kind),
        )
        return assuming(platform, facts)

    async def _prepare(self, method: Method) -> None:
        inventory, instances = self._monitor.inventory, self.instances.value
        # Unhealthy ones too: the pods that have them may restart.
        answering = self._monitor.answering
        cards = [gpu for gpu in inventory.gpus if gpu.uuid in answering]
        driver, ctk = replace(self._facts.driver, dev_root=method.dev_root), self._facts.toolkit.ctk
        self._nodes = await self._device_nodes.ensure(driver, ctk, card_nodes(cards), instances)
        finding = (
            f"CUDA needs {method.dev_root / UVM}, which is missing; run nvidia-modprobe -u -c0"
        )
        self._monitor.report("uvm", [finding] if self._nodes & {CONTROL, UVM} == {CONTROL} else [])
        if method.has_own_spec and ctk:
            sources = cdi.Sources(
                ctk=ctk,
                driver=driver,
                driver_version=inventory.driver_version,
                device_nodes=self._nodes,
                minors={gpu.uuid: gpu.minor for gpu in cards if gpu.mode is not Mode.MIG},
                instances=instances,
            )
            self._in_spec = await self._spec.renew(sources)

    def _why_not_card(self, gpu: Gpu) -> str:
        method = self._method
        # A spec lists a MIG card's instances in its place.
        if not self._sees_host or gpu.mode is Mode.MIG:
            return self._attachment.problem
        needed = card_nodes([gpu]) if method.pass_device_specs else []
        missing = (method.dev_root / path for path in needed if path not in self._nodes)
        return self.why_not(gpu.uuid) or "".join(
            f"the host has no {path}; run nvidia-smi there as root" for path in missing
        )

    def _with_attachment(self, inventory: Inventory) -> Inventory:
        reasons = {
            gpu.uuid: f"{NOT_ATTACHABLE}: {reason}"
            for gpu in inventory.gpus
            if gpu.healthy and (reason := self._why_not_card(gpu))
        }
        return structs.replace(out_of_service(inventory, reasons), attachment=self._attachment)
