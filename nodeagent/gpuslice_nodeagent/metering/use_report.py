"""Puts the record of measured use on the node's Device."""

import time
from collections.abc import Callable

import structlog

from gpuslice.domain import names
from gpuslice.domain.measured_use import encode_use
from gpuslice.kube.api import Api, KubeError
from gpuslice.kube.resources import DEVICES
from gpuslice_nodeagent.metering.reading import Reading
from gpuslice_nodeagent.metering.use_log import UseLog
from gpuslice_nodeagent.node.latest import Latest
from gpuslice_nodeagent.settings.agent import AgentSettings

log = structlog.get_logger()


async def report_use(
    api: Api,
    settings: AgentSettings,
    readings: Latest[Reading],
    why_unpublished: Callable[[], str | None],
) -> None:
    """Only a reading leads to a write, so the record of a meter that hangs goes stale."""
    uses, problem = UseLog(settings.metering), ""
    async for reading in readings.follow():
        uses.add(reading)
        if why_unpublished():  # The Device may be another program's.
            continue
        if (record := uses.due(time.time() - (time.monotonic() - reading.at))) is None:
            continue
        change = {"metadata": {"annotations": {names.MEASURED_USE: encode_use(record)}}}
        try:
            await api.patch(DEVICES, settings.node_name, change)
        except KubeError as error:
            if problem != (problem := str(error)):
                log.warning("measured use not published", error=problem)
        else:
            uses.written(record)
