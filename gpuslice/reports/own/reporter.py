"""The server that keeps each namespace's GpuReport current.

It is a process of its own, since one explanation can take a second that no scheduler may spare.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import structlog

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import Api, ApiError, Json, KubeError, unless_gone
from gpuslice.kube.informer import pages
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.watched import ClusterWatch
from gpuslice.reports.own.ceilings import read_ceilings
from gpuslice.reports.own.desk import SPACING_SECONDS, Desk
from gpuslice.reports.own.stored import GPU_REPORTS, NAME, ReportObject, decode, encode
from gpuslice.reports.own.survey import Survey
from gpuslice.reports.own.tally import Tally
from gpuslice.runtime.address import Address
from gpuslice.runtime.http import create_app, serve
from gpuslice.runtime.process import Job, run_together

WRITES_A_SECOND = 10
BYTES_A_SECOND = 256 << 10
# It rests this many times as long as it has worked.
REST = 2
_EXPLAIN_SECONDS = 1.0
_LEAST_ROUND_SECONDS = 2.0
# Only a GPU pod's change starts a round at once. For all else, one comes this often.
_LONGEST_REST_SECONDS = 30.0

log = structlog.get_logger()


async def run_reporter(api: Api, listen: Address | None) -> None:
    reporter = Reporter(api)
    jobs: list[Job] = [reporter.run()]
    if listen:
        jobs.append(serve(create_app(ready=[reporter.why_unready]), listen))
    await run_together(*jobs)


class Reporter:
    def __init__(self, api: Api) -> None:
        self._api, self._desk, self._changed = api, Desk(), asyncio.Event()
        self._watch = ClusterWatch(api, lambda: None, on_pod=self._pod_changed)
        self._gpu_pods: set[str] = set()
        self._problem: str | None = "still reading the cluster"

    def why_unready(self) -> str | None:
        return self._watch.problem or self._problem

    async def run(self) -> None:
        await run_together(self._watch.run(), self._report())

    def _pod_changed(self, key: str) -> None:
        was_ours, pod = key in self._gpu_pods, self._watch.pods.get(key)
        self._gpu_pods.discard(key)
        if pod and _may_want_a_gpu(pod):
            self._gpu_pods.add(key)
            self._desk.waits.note(pod)
        if was_ours or key in self._gpu_pods:
            self._changed.set()

    async def _report(self) -> None:
        while True:
            if await self._attempt(self._restore):
                break
            await asyncio.sleep(_LEAST_ROUND_SECONDS)
        await self._watch.wait_until_synced()
        while True:
            was_quiet = not self._changed.is_set()
            self._changed.clear()
            if not await self._attempt(self._round):
                await asyncio.sleep(SPACING_SECONDS)
                continue
            # A change that came too soon after a write has yet to be written.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_REST_SECONDS if was_quiet else SPACING_SECONDS):
                    await self._changed.wait()

    async def _attempt(self, step: Callable[[], Job]) -> bool:
        try:
            await step()
        except UserError as error:
            log.warning("cannot report", error=str(error))
            self._problem = str(error)
            return False
        return True

    async def _restore(self) -> None:
        async for stored, _ in pages(self._api, GPU_REPORTS, ReportObject, "", ""):
            for each in (it for it in stored if it.metadata.name == NAME):
                try:
                    tally = decode(each).tally
                except UserError as error:
                    log.warning("starting a report afresh", error=str(error))
                    tally = Tally()
                self._desk.restore(each.metadata.namespace, tally)

    async def _round(self) -> None:
        if problem := self._watch.problem:  # What the watches hold must not pass for new.
            raise KubeError(problem)
        started = time.monotonic()
        ceilings = await read_ceilings(self._api)
        survey = Survey(await self._watch.dry_run(), ceilings)
        self._desk.take(survey)
        self._problem = None
        await self._explain(survey, max(_EXPLAIN_SECONDS, time.monotonic() - started))
        worked = time.monotonic() - started
        next_round = started + max(_LEAST_ROUND_SECONDS, (1 + REST) * worked)
        if not await write_until(self._api, self._desk, survey, next_round):
            self._changed.set()
        await asyncio.sleep(next_round - time.monotonic())

    async def _explain(self, survey: Survey, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for namespace, kind in self._desk.to_explain(survey):
            if time.monotonic() > deadline:
                self._changed.set()
                return
            try:
                await self._desk.explain(self._api, survey, namespace, kind)
            except Exception:
                # One odd pod must not silence every namespace.
                pod = survey.groups[namespace][kind].first
                log.exception("cannot explain", pod=pod.metadata.key)
            await asyncio.sleep(0)


async def write_until(api: Api, desk: Desk, survey: Survey, deadline: float) -> bool:
    """Within the budgets of writes, bytes and CPU. Returns whether every namespace had its turn."""
    for namespace in desk.to_write(survey):
        if (started := time.monotonic()) > deadline:
            return False
        is_spent = desk.is_spent(survey, namespace)
        report = None if is_spent else desk.news(survey, namespace)
        spec = encode(report) if report else None
        pause = (1 + REST) * (time.monotonic() - started)
        if spec or is_spent:
            size = len(spec["data"]) if spec else 0
            pause = max(pause, 1 / WRITES_A_SECOND, size / BYTES_A_SECOND)
            await _write(api, desk, namespace, spec)
        await asyncio.sleep(started + pause - time.monotonic())
    return True


async def _write(api: Api, desk: Desk, namespace: str, spec: Json | None) -> None:
    try:
        if spec is None:
            await unless_gone(api.delete(GPU_REPORTS, NAME, namespace))
            desk.forget(namespace)
            return
        body = {"apiVersion": GPU_REPORTS.api_version, "kind": "GpuReport", "spec": spec}
        await api.request(
            "PATCH",
            GPU_REPORTS.path(NAME, namespace),
            body | {"metadata": {"name": NAME}},
            query={"fieldManager": "gpuslice-reporter", "force": "true"},
            content_type="application/apply-patch+yaml",
        )
    except KubeError as error:
        if not (isinstance(error, ApiError) and error.status == HTTPStatus.NOT_FOUND):
            log.warning("report not written", namespace=namespace, error=str(error))
            desk.not_written(namespace)
        else:  # The namespace has gone, or a quota names one that was never made.
            desk.namespace_gone(namespace)


def _may_want_a_gpu(pod: ExplainedPod) -> bool:
    containers = (*(pod.spec.init_containers or ()), *(pod.spec.containers or ()))
    return any("/" in name for it in containers for name in it.resources.limits)
