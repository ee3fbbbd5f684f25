"""`doctor`'s check of node autoscalers: which the cluster has, and what their set-up lacks."""

from collections.abc import Iterator
from contextlib import suppress

from gpuslice.domain import names
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.autoscalers import ACCELERATOR_LABELS, READY_RESOURCE, STARTED, is_stand_in
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.nodes import allocatable
from gpuslice.kube.objects import KubeObject
from gpuslice.kube.optional import is_served
from gpuslice.kube.resources import CONFIG_MAPS
from gpuslice.reports.autoscaling.stand_ins import REFUSALS, last_event
from gpuslice.reports.base import listed
from gpuslice.reports.doctor.findings import Check, Finding, fault, warning
from gpuslice.reports.doctor.karpenter_checks import (
    NODE_OVERLAYS,
    NODE_POOLS,
    NodeOverlay,
    NodePool,
    check_karpenter,
)
from gpuslice.reports.doctor.node_checks import has_startup_taint, is_starting
from gpuslice.reports.snapshot import Snapshot, list_optional

_STATUS_CONFIG_MAP = "cluster-autoscaler-status"
_MAX_STAND_INS_READ = 5


async def check_autoscalers(api: Api, snapshot: Snapshot, *, enabled: bool) -> Check:
    """`enabled` is whether gpuslice runs with `--autoscaler`."""
    classic, karpenter = await _has_cluster_autoscaler(api), await is_served(api, NODE_POOLS)
    found = " and ".join(["cluster-autoscaler"] * classic + ["Karpenter"] * karpenter)
    findings = list(check_starting_nodes(snapshot))
    if found and not enabled:
        problem = (
            f"The cluster has {found}, which sees totals and not cards. If it manages GPU nodes, "
            "it leaves pods waiting, and can remove a node whose pods fit nowhere else."
        )
        findings.append(warning(problem, "Set the chart value extender.autoscaler=true."))
    if enabled and not found:
        problem = "gpuslice asks for nodes, but no cluster-autoscaler or Karpenter was found."
        fix = f"Install one. If one runs, let doctor read the ConfigMap {_STATUS_CONFIG_MAP}."
        findings.append(warning(problem, fix))
    if classic:
        findings += _check_cluster_autoscaler(snapshot, enabled=enabled)
    if karpenter and enabled:
        pools = await list_optional(api, NODE_POOLS, NodePool, snapshot)
        overlays = await list_optional(api, NODE_OVERLAYS, NodeOverlay, snapshot)
        if unread := sorted(snapshot.forbidden & {NODE_POOLS.plural, NODE_OVERLAYS.plural}):
            problem = f"You may not list {listed(unread, 2)}."
            findings.append(warning(problem, "Run doctor with that permission."))
        else:
            findings += check_karpenter(snapshot, pools, overlays)
    findings += await _refused_stand_ins(api, snapshot)
    subject = (
        f"The set-up of {found} lacks nothing that shows."
        if found
        else "No node autoscaler was found."
    )
    return Check(name="autoscaler", subject=subject, findings=findings)


async def _has_cluster_autoscaler(api: Api) -> bool:
    """By its ConfigMap, since a cloud runs it out of sight."""
    for namespace in ("kube-system", ""):
        with suppress(ApiError):
            selector = field_equals("metadata.name", _STATUS_CONFIG_MAP)
            if await list_all(api, CONFIG_MAPS, KubeObject, namespace, selector):
                return True
    return False


def check_starting_nodes(snapshot: Snapshot) -> Iterator[Finding]:
    nodes = sorted(snapshot.nodes.items())
    if stuck := [name for name, it in nodes if has_startup_taint(it) and not is_starting(it)]:
        yield fault(
            f"No card has come on sale on {listed(stuck, 3)}, so the startup taint stays.",
            f"Have the driver's pods tolerate {names.STARTUP_TAINT}, and read the agent's log.",
        )


def _check_cluster_autoscaler(snapshot: Snapshot, *, enabled: bool) -> Iterator[Finding]:
    nodes = {name: it for name, it in sorted(snapshot.nodes.items()) if snapshot.state(name).gpus}
    unready = [
        name
        for name, node in nodes.items()
        if node.metadata.labels.keys() & ACCELERATOR_LABELS and not is_starting(node)
        if not (allocatable(node, names.NVIDIA_GPU) or allocatable(node, READY_RESOURCE))
    ]
    if unready:
        fix = "Set the chart value extender.autoscaler=true, or leave the label out."
        yield (fault if enabled else warning)(
            f"cluster-autoscaler takes {listed(unready, 3)} for unready, because of an "
            "accelerator label.",
            "Check that the reconciler runs with --autoscaler, and that a card is healthy."
            if enabled
            else fix,
        )
    tainted = (STARTED in it.metadata.annotations or has_startup_taint(it) for it in nodes.values())
    if enabled and nodes and not any(tainted):
        yield warning(
            "No GPU node has started with the startup taint. Without it, cluster-autoscaler adds "
            "more nodes while a new one loads its driver.",
            f"Have the node groups register with the taint {names.STARTUP_TAINT}=true:NoSchedule",
        )


async def _refused_stand_ins(api: Api, snapshot: Snapshot) -> list[Finding]:
    stand_ins = sorted(
        (it.metadata for it in snapshot.pods.values() if is_stand_in(it)),
        key=lambda it: it.creation_timestamp or "",
    )
    for metadata in stand_ins[:_MAX_STAND_INS_READ]:
        if (event := await last_event(api, metadata)) and event.reason in REFUSALS:
            problem = (
                f"The autoscaler adds no node for the stand-in {metadata.key}: {event.message}"
            )
            fix = "If a node type could hold its pod, check it against gpuslice node-template."
            return [warning(problem, fix)]
    return []
