"""Idle timeouts that cannot be read. The webhook sees only those that a pod is created with."""

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.domain.offers import parse_idle_timeout
from gpuslice.kube.api import Api
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.resources import NAMESPACES
from gpuslice.reports.doctor.findings import Check, warning
from gpuslice.reports.snapshot import Snapshot, list_optional

_FIX = f"Write the annotation {names.IDLE_TIMEOUT} with a time such as 2h."


async def check_idle_timeouts(api: Api, snapshot: Snapshot) -> list[Check]:
    """None where no pod or namespace has one."""
    namespaces = await list_optional(api, NAMESPACES, KubeObject, snapshot)
    findings, any_stated = [], False
    for kind, objects in (("Namespace", namespaces), ("Pod", snapshot.pods.values())):
        for metadata in (it.metadata for it in objects):
            if names.IDLE_TIMEOUT in metadata.labels:
                any_stated = True
                problem = f"{names.IDLE_TIMEOUT} is a label, where it has no effect"
                findings.append(warning(f"{kind} {metadata.key}: {problem}.", _FIX))
            if (text := metadata.annotations.get(names.IDLE_TIMEOUT)) is not None:
                any_stated = True
                try:
                    parse_idle_timeout(text)
                except UserError as error:
                    findings.append(warning(f"{kind} {metadata.key}: {error}.", _FIX))
    check = Check(name="idle", subject="Every idle timeout can be read.", findings=findings)
    return [check] * any_stated
