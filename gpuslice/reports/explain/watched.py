"""Snapshots and dry runs of a cluster that is watched, so that no pod or node is listed again."""

from collections.abc import Callable

from gpuslice.kube.api import Api
from gpuslice.kube.fit.inquiry import paced
from gpuslice.kube.informer import Store
from gpuslice.kube.objects import Device, Node
from gpuslice.kube.pods import UNFINISHED
from gpuslice.kube.resources import DEVICES, NODES, PODS
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.pacing import Pace
from gpuslice.reports.snapshot import Snapshot, making_snapshot
from gpuslice.reports.team_facts import TeamWatch
from gpuslice.runtime.process import run_together
from gpuslice.scheduling.patience import DEFAULT_PATIENCE, Patience
from gpuslice_extender.webhook.installed import installed_patience


class ClusterWatch:
    def __init__(
        self,
        api: Api,
        on_change: Callable[[], None],
        pace: Pace = paced,
        on_pod: Callable[[str], None] | None = None,
    ) -> None:
        """`on_pod` is given the key of a pod that changes, in place of `on_change`."""
        self._api, self._pace = api, pace
        self._nodes = Store(api, NODES, Node, lambda _: on_change())
        self._devices = Store(api, DEVICES, Device, lambda _: on_change())
        self._pods = Store(
            api, PODS, ExplainedPod, on_pod or (lambda _: on_change()), field_selector=UNFINISHED
        )
        self._stores = self._nodes, self._devices, self._pods
        self._teams = TeamWatch(api, on_change)

    @property
    def pods(self) -> dict[str, ExplainedPod]:
        """As they are now, by NAMESPACE/NAME."""
        return self._pods.objects

    @property
    def problem(self) -> str:
        """Why a watch keeps failing, if one does."""
        return next((it.why_stale() for it in self._stores if it.error), None) or ""

    async def run(self) -> None:
        await run_together(*(it.run() for it in (*self._stores, self._teams)))

    async def wait_until_synced(self) -> None:
        for store in self._stores:
            await store.synced.wait()
        await self._teams.wait_until_synced()

    async def snapshot(self) -> Snapshot:
        return await self._snapshot([*self.pods.values()], DEFAULT_PATIENCE)

    async def dry_run(self) -> DryRun:
        """It still lists what is not watched, such as PodGroups and Jobs."""
        patience = await installed_patience(self._api)
        pods = [*self.pods.values()]
        dry_run = await DryRun.of(self._api, await self._snapshot(pods, patience), pods, self._pace)
        await self._pace(dry_run.warming_up())
        return dry_run

    async def _snapshot(self, pods: list[ExplainedPod], patience: Patience) -> Snapshot:
        nodes, devices = [*self._nodes.objects.values()], [*self._devices.objects.values()]
        steps = making_snapshot(nodes, devices, pods, self._teams.facts, patience)
        snapshot = await self._pace(steps)
        await self._pace(snapshot.scheduler.warm_up())
        self._teams.widen_for(snapshot.view)
        return snapshot
