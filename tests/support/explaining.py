"""Explain the pods of a made-up cluster, with no server."""

import json

import msgspec

from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import Device, Node
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.explain.subjects import explain_unbound
from gpuslice.reports.snapshot import snapshot_of
from gpuslice.reports.team_facts import TeamFacts
from tests.build import decode


class Stored:
    """An API server that has these objects, by their plural. A number is the status to answer."""

    def __init__(self, **objects):
        self.objects = objects

    def _of(self, resource, namespace):
        if isinstance(objects := self.objects.get(resource.plural, ()), int):
            raise ApiError(objects, "refused")
        return [it for it in objects if namespace in ("", it["metadata"].get("namespace"))]

    async def list_page(self, resource, namespace, query):
        return json.dumps({"metadata": {}, "items": self._of(resource, namespace)}).encode()

    async def find(self, resource, name, namespace=""):
        found = (it for it in self._of(resource, namespace) if it["metadata"]["name"] == name)
        return next((json.dumps(it).encode() for it in found), None)

    async def get(self, resource, name, namespace=""):
        if (body := await self.find(resource, name, namespace)) is None:
            raise ApiError(404, "not found")
        return body

    async def request(self, method, path, query=None):
        if plural := next((it for it in self.objects if self.objects[it] == 403), None):
            return f'"{plural}"'.encode()  # For discovery.
        raise ApiError(404, "not found")


async def dry_run_of(fleet, api=None):
    nodes = [decode(it, Node) for it in fleet.nodes]
    devices = [decode(it, Device) for it in fleet.devices]
    pods = [decode(it, ExplainedPod) for it in fleet.pods]
    snapshot = snapshot_of(nodes, devices, pods, TeamFacts(fleet.quotas))
    return await DryRun.of(api or Stored(), snapshot, pods)


async def explained(fleet, key, api=None, **options):
    dry_run = await dry_run_of(fleet, api)
    return await explain_unbound(api or Stored(), dry_run, dry_run.pods[key], **options)


def as_lists(fleet):
    """For `serve_lists`."""
    return {
        kind: [msgspec.Raw(msgspec.json.encode(it)) for it in getattr(fleet, kind)]
        for kind in ("nodes", "devices", "pods")
    }


def owned(pod, kind, name):
    owner = {"kind": kind, "name": name, "uid": name, "controller": True, "apiVersion": "batch/v1"}
    pod["metadata"]["ownerReferences"] = [owner]
    return pod


def refused(pod, message, reason="Unschedulable"):
    """As kube-scheduler leaves it."""
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    pod["status"] = {"conditions": [condition]}
    return pod
