"""Says on the Device and on each pod whether limits are enforced, watched or only counted."""

import time
from collections.abc import Iterable, Mapping

import msgspec
import structlog
from msgspec.structs import asdict, replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Control, Enforcement, Inventory
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.objects import Metadata
from gpuslice.kube.resources import PODS
from gpuslice.runtime.process import run_together
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.isolation.evidence import Evidence
from gpuslice_nodeagent.isolation.limiter import Limiter
from gpuslice_nodeagent.isolation.manager import exemption_of, provider_of
from gpuslice_nodeagent.isolation.means import Choice
from gpuslice_nodeagent.isolation.vgpu_manager import counts_all_use
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.metering.meter import Meter
from gpuslice_nodeagent.metering.reading import ContainerKey, MeteredContainer, Reading
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.settings.isolation import DRIVER, HAMI_CORE, MPS, NONE, VGPU_MANAGER

ANNOTATION = names.ENFORCEMENT
_VERSION = 1
_RETRY_SECONDS = 30
# MPS caps each process, so two of them can exceed their container's grant.
_HOLD_MEMORY = (DRIVER, HAMI_CORE, VGPU_MANAGER)
# HAMi-core lets the launch of a CUDA graph pass its throttle.
_HOLD_COMPUTE = (MPS, VGPU_MANAGER)
_UNSEEN = "no process has been seen under it yet"

log = structlog.get_logger()


def enforcement(provider: str, watching: Enforcement, note: str, *, held: bool) -> Enforcement:
    return Enforcement(
        provider=provider,
        memory=Control.ENFORCED if held and provider in _HOLD_MEMORY else watching.memory,
        compute=Control.ENFORCED if held and provider in _HOLD_COMPUTE else watching.compute,
        note=note,
    )


def _of_container(
    container: MeteredContainer, entry: CheckpointEntry, held: bool | None, watching: Enforcement
) -> Enforcement:
    provider, note = provider_of(entry), ""
    if provider == NONE:
        note = exemption_of(entry) and f"the container {exemption_of(entry)}"
    elif provider == VGPU_MANAGER and not counts_all_use(entry.envs):
        held = False
    elif held is None:
        note = _UNSEEN
    elif not held:
        note = "a process has got past it" if provider != DRIVER else "the limit does not hold"
    shown = enforcement(provider, watching, note, held=bool(held))
    # If it reserved no compute, it has no such limit to enforce.
    return shown if container.slices[0].core else replace(shown, compute=watching.compute)


def outdated_annotations(
    containers: Mapping[ContainerKey, MeteredContainer],
    checkpoint: Iterable[CheckpointEntry],
    held: Mapping[ContainerKey, bool],
    watching: Enforcement,
) -> list[tuple[Metadata, str]]:
    """Each pod whose annotation is not yet right, with the right one."""
    pods: dict[str, Metadata] = {}
    by_pod: dict[str, dict[str, object]] = {}
    for entry in checkpoint:
        container = containers.get((entry.pod_uid, entry.container))
        if container and container.slices:
            shown = asdict(_of_container(container, entry, held.get(container.key), watching))
            pods[entry.pod_uid] = container.pod.metadata
            said = {key: value for key, value in shown.items() if value}
            by_pod.setdefault(entry.pod_uid, {})[entry.container] = said
    wanted = (
        (pod, {"version": _VERSION, "containers": dict(sorted(by_pod[uid].items()))})
        for uid, pod in pods.items()
    )
    texts = ((pod, msgspec.json.encode(value).decode()) for pod, value in wanted)
    return [(pod, text) for pod, text in texts if pod.annotations.get(ANNOTATION) != text]


class Announcer:
    def __init__(
        self,
        api: Api,
        monitor: Monitor,
        meter: Meter,
        chosen: Latest[Choice],
        evidence: Evidence,
        limiter: Limiter,
    ) -> None:
        self._limiter = limiter
        self._api = api
        self._monitor = monitor
        self._meter = meter
        self._chosen = chosen
        self._evidence = evidence
        # The providers that have held a container here.
        self._seen_at_work: set[str] = set()
        # The last reading for which the evidence is in.
        self._judged = Latest(Reading())
        monitor.amend("enforcement", self._with_enforcement)

    async def run(self) -> None:
        # Apart, so that no limit waits for the API server.
        await run_together(self._gather_evidence(), self._annotate_pods(), self._follow_choice())

    def _with_enforcement(self, inventory: Inventory) -> Inventory:
        choice = self._chosen.value
        held = choice.proven or choice.name in self._seen_at_work
        note = choice.note or ("" if held else _UNSEEN)
        shown = enforcement(choice.name, self._meter.watching, note, held=held)
        return replace(inventory, enforcement=shown)

    async def _follow_choice(self) -> None:
        async for _ in self._chosen.follow():
            self._monitor.amend("enforcement", self._with_enforcement)

    async def _gather_evidence(self) -> None:
        async for reading in self._meter.readings.follow():
            # In turn, since both set the driver's limits.
            await self._limiter.follow(reading, self._meter.checkpoint)
            await self._evidence.update(reading, self._meter.checkpoint, self._limiter.limits)
            self._seen_at_work |= {
                provider_of(entry)
                for entry in self._meter.checkpoint
                if self._evidence.held.get((entry.pod_uid, entry.container))
            }
            self._judged.set(reading)

    async def _annotate_pods(self) -> None:
        meter, paused_until = self._meter, 0.0
        async for reading in self._judged.follow():
            if reading.at < paused_until:
                continue
            known = reading.containers, meter.checkpoint, self._evidence.held, meter.watching
            for pod, text in outdated_annotations(*known):
                patch = {"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: text}}}
                try:
                    await self._api.patch(PODS, pod.name, patch, pod.namespace)
                except KubeError as error:
                    # Such a pod has gone, or has been replaced.
                    if getattr(error, "status", 0) not in (404, 409, 422):
                        log.warning("enforcement not shown", pod=pod.key, error=str(error))
                        paused_until = time.monotonic() + _RETRY_SECONDS
                        break
