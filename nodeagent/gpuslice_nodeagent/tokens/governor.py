"""Applies each token container's limits after every reading of the meter."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import structlog

from gpuslice.domain.quantity import QuantityError, parse_quantity
from gpuslice_nodeagent.isolation import vgpu_config
from gpuslice_nodeagent.isolation.directories import ContainerDirectory, TokenLimits
from gpuslice_nodeagent.metering.cgroups import CpuGroup, find_cpu_group
from gpuslice_nodeagent.metering.reading import ContainerKey, MeteredContainer, Reading
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.settings.tokens import TokenSettings
from gpuslice_nodeagent.tokens.budget import Consumer, Split, divide, opening

log = structlog.get_logger()


@dataclass
class _Account:
    container: MeteredContainer
    consumer: Consumer
    container_id: str = ""
    group: CpuGroup | None = None
    # When the CPU was last read, and its seconds by then.
    counted: tuple[float, float] | None = None
    problem: str = ""


def limit_of(container: MeteredContainer, resource: str, scale: int = 1) -> int:
    try:
        limits = container.pod.container(container.name).resources.limits
        return int(parse_quantity(limits.get(resource, 0)) * scale)
    except QuantityError:
        return 0


class Governor:
    def __init__(
        self, settings: TokenSettings, readings: Latest[Reading], root: Path, cgroup_root: Path
    ) -> None:
        self._settings = settings
        self._readings = readings
        self._root = root
        self._cgroup_root = cgroup_root
        self._accounts: dict[ContainerKey, _Account] = {}

    def announce(self, container: MeteredContainer) -> ContainerDirectory:
        """A container is about to start: give it its opening limits. Raises OSError."""
        account = self._accounts[container.key] = self._open(container)
        self._apply(account, opening(account.consumer, self._settings.tariff.weight))
        return self._directory(container)

    async def run(self) -> None:
        try:
            async for reading in self._readings.follow():
                await self._govern(reading)
        finally:
            # Nobody will now give a container its requested share back, or call in a loan.
            for account in self._accounts.values():
                with contextlib.suppress(OSError):
                    self._apply(account, opening(account.consumer, self._settings.tariff.weight))

    async def _govern(self, reading: Reading) -> None:
        accounts = {}
        for key, container in reading.containers.items():
            # Only a container that has been announced, maybe to an earlier agent, has the file.
            if self._tokens(container) and self._directory(container).limits.exists():
                accounts[key] = self._accounts.get(key) or self._open(container)
                accounts[key].container = container
        self._accounts = dict(accounts)
        for account in accounts.values():
            await self._measure(account, reading)
        other_use = {
            uuid: card.total.core
            - sum(use.core for k, use in card.granted.items() if k in accounts)
            for uuid, card in reading.cards.items()
        }
        consumers = {key: account.consumer for key, account in accounts.items()}
        for key, split in divide(consumers, other_use, self._settings.tariff.weight).items():
            # Meanwhile the pod may have gone, and its directory with it.
            if self._directory(accounts[key].container).limits.exists():
                try:
                    self._apply(accounts[key], split)
                except OSError as error:
                    _warn_once(accounts[key], error)

    async def _measure(self, account: _Account, reading: Reading) -> None:
        container = account.container
        container_id = container.pod.container_ids.get(container.name, "")
        if container_id != account.container_id:
            group = await asyncio.to_thread(find_cpu_group, self._cgroup_root, container_id)
            account.container_id, account.group, account.counted = container_id, group, None
        cpu_use = 0.0
        if account.group:
            try:
                before, account.counted = (
                    account.counted,
                    (reading.at, account.group.used_seconds()),
                )
            except OSError:
                account.group = None
            else:
                if before and reading.at > before[0]:
                    cpu_use = 100 * (account.counted[1] - before[1]) / (reading.at - before[0])
        cards = [reading.cards.get(piece.uuid) for piece in container.slices]
        known = [card for card in cards if card and card.core_known]
        uses = [card.granted[container.key].core for card in known if container.key in card.granted]
        gpu_use = max(uses, default=0) if cards and len(known) == len(cards) else None
        account.consumer = replace(account.consumer, cpu_use=cpu_use, gpu_use=gpu_use)

    def _apply(self, account: _Account, split: Split) -> None:
        container, directory = account.container, self._directory(account.container)
        account.consumer = replace(account.consumer, last=split)
        cpu = min(split.cpu, limit_of(container, "cpu", 100) or split.cpu)
        limits = TokenLimits(account.consumer.tokens, cpu)
        if not self._settings.observe_only:
            if account.group:
                try:
                    account.group.limit(cpu)
                    limits.cpu_applied = True
                except OSError as error:
                    _warn_once(account, error)
            # The library throttles only a container that started with a compute limit.
            if (
                account.consumer.core
                and (config := vgpu_config.config_path(directory.path)).exists()
            ):
                vgpu_config.set_compute(config, len(container.slices), split.gpu)
                limits.gpu_applied = True
        slices = tuple(msgspec.structs.replace(piece, core=split.gpu) for piece in container.slices)
        directory.write_limits(slices, limits)

    def _open(self, container: MeteredContainer) -> _Account:
        cards = tuple(piece.uuid for piece in container.slices)
        core = container.slices[0].core if cards else 0
        return _Account(container, Consumer(self._tokens(container), cards, core))

    def _tokens(self, container: MeteredContainer) -> int:
        return limit_of(container, self._settings.tariff.resource)

    def _directory(self, container: MeteredContainer) -> ContainerDirectory:
        return ContainerDirectory(self._root, *container.key)


def _warn_once(account: _Account, error: OSError) -> None:
    if account.problem != str(error):
        log.warning("limit not applied", container=str(account.container), error=str(error))
    account.problem = str(error)
