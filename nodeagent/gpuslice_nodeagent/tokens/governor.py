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
from gpuslice_nodeagent.metering.reading import ContainerKey, Reading, Tenant
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.settings.tokens import TokenSettings
from gpuslice_nodeagent.tokens.budget import Spender, Split, divide, opening

log = structlog.get_logger()


@dataclass
class _Account:
    tenant: Tenant
    spender: Spender
    container_id: str = ""
    group: CpuGroup | None = None
    # When the CPU was last read, and its seconds by then.
    counted: tuple[float, float] | None = None
    problem: str = ""


def limit_of(tenant: Tenant, resource: str, scale: int = 1) -> int:
    try:
        limits = tenant.pod.container(tenant.name).resources.limits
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

    def announce(self, tenant: Tenant) -> ContainerDirectory:
        """A container is about to start: give it its opening limits. Raises OSError."""
        account = self._accounts[tenant.key] = self._open(tenant)
        self._apply(account, opening(account.spender, self._settings.tariff.weight))
        return self._directory(tenant)

    async def run(self) -> None:
        try:
            async for reading in self._readings.follow():
                await self._govern(reading)
        finally:
            # Nobody will now give a container its requested share back, or call in a loan.
            for account in self._accounts.values():
                with contextlib.suppress(OSError):
                    self._apply(account, opening(account.spender, self._settings.tariff.weight))

    async def _govern(self, reading: Reading) -> None:
        accounts = {}
        for key, tenant in reading.tenants.items():
            # Only a container that has been announced, maybe to an earlier agent, has the file.
            if self._tokens(tenant) and self._directory(tenant).limits.exists():
                accounts[key] = self._accounts.get(key) or self._open(tenant)
                accounts[key].tenant = tenant
        self._accounts = dict(accounts)
        for account in accounts.values():
            await self._measure(account, reading)
        other_use = {
            uuid: card.total.core
            - sum(use.core for k, use in card.granted.items() if k in accounts)
            for uuid, card in reading.cards.items()
        }
        spenders = {key: account.spender for key, account in accounts.items()}
        for key, split in divide(spenders, other_use, self._settings.tariff.weight).items():
            # Meanwhile the pod may have gone, and its directory with it.
            if self._directory(accounts[key].tenant).limits.exists():
                try:
                    self._apply(accounts[key], split)
                except OSError as error:
                    _complain(accounts[key], error)

    async def _measure(self, account: _Account, reading: Reading) -> None:
        tenant = account.tenant
        container_id = tenant.pod.container_ids.get(tenant.name, "")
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
        cards = [reading.cards.get(piece.uuid) for piece in tenant.slices]
        known = [card for card in cards if card and card.core_known]
        uses = [card.granted[tenant.key].core for card in known if tenant.key in card.granted]
        gpu_use = max(uses, default=0) if cards and len(known) == len(cards) else None
        account.spender = replace(account.spender, cpu_use=cpu_use, gpu_use=gpu_use)

    def _apply(self, account: _Account, split: Split) -> None:
        tenant, directory = account.tenant, self._directory(account.tenant)
        account.spender = replace(account.spender, last=split)
        cpu = min(split.cpu, limit_of(tenant, "cpu", 100) or split.cpu)
        limits = TokenLimits(account.spender.tokens, cpu)
        if not self._settings.observe_only:
            if account.group:
                try:
                    account.group.limit(cpu)
                    limits.cpu_applied = True
                except OSError as error:
                    _complain(account, error)
            # The library throttles only a container that started with a compute limit.
            if (
                account.spender.core
                and (config := vgpu_config.config_path(directory.path)).exists()
            ):
                vgpu_config.set_compute(config, len(tenant.slices), split.gpu)
                limits.gpu_applied = True
        slices = tuple(msgspec.structs.replace(piece, core=split.gpu) for piece in tenant.slices)
        directory.write_limits(slices, limits)

    def _open(self, tenant: Tenant) -> _Account:
        cards = tuple(piece.uuid for piece in tenant.slices)
        core = tenant.slices[0].core if cards else 0
        return _Account(tenant, Spender(self._tokens(tenant), cards, core))

    def _tokens(self, tenant: Tenant) -> int:
        return limit_of(tenant, self._settings.tariff.resource)

    def _directory(self, tenant: Tenant) -> ContainerDirectory:
        return ContainerDirectory(self._root, *tenant.key)


def _complain(account: _Account, error: OSError) -> None:
    if account.problem != str(error):
        log.warning("limit not applied", container=str(account.tenant), error=str(error))
    account.problem = str(error)
