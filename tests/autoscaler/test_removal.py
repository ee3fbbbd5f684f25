"""The pods for which an autoscaler would keep a node, so that emptying it would be in vain."""

import pytest

from gpuslice.kube.api import connect
from gpuslice.kube.autoscalers import DO_NOT_DISRUPT, HOSTNAME, SAFE_TO_EVICT
from gpuslice.kube.feed import feed_node
from gpuslice.kube.fit.budgets import Budget
from gpuslice.kube.fit.reader import Reader
from gpuslice.kube.fit.removal import keeps_its_node, would_be_kept
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.objects import Node
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.scheduler import Scheduler
from tests.accounts import credentials
from tests.build import decode
from tests.stack import pod_manifest
from tests.support.cluster import PODS

SCRATCH, HOST = {"name": "a", "emptyDir": {}}, {"name": "b", "hostPath": {"path": "/data"}}
BOTH, NEITHER, NOT_KARPENTER = (True, True), (False, False), (True, False)


def manifest(name="p", kind="ReplicaSet", namespace="default", annotations=None, **spec):
    pod = pod_manifest(name, spec=spec, annotations=annotations)
    owner = {"apiVersion": "apps/v1", "kind": kind, "name": "o", "uid": "o", "controller": True}
    pod["metadata"] |= {"namespace": namespace, "ownerReferences": [owner] if kind else []}
    return pod


@pytest.mark.parametrize(
    ("details", "allowed", "kept"),
    [
        ({}, [], NEITHER),
        ({"kind": None}, [], BOTH),
        ({"kind": None, "annotations": {SAFE_TO_EVICT: "true"}}, [], NEITHER),
        ({"kind": "RayCluster"}, [], NOT_KARPENTER),
        ({"annotations": {SAFE_TO_EVICT: "false"}}, [], BOTH),
        ({"annotations": {SAFE_TO_EVICT: "on-completion"}}, [], BOTH),
        ({"kind": "DaemonSet", "annotations": {DO_NOT_DISRUPT: "true"}}, [], BOTH),
        ({"volumes": [SCRATCH]}, [], NOT_KARPENTER),
        ({"volumes": [HOST]}, [], NOT_KARPENTER),
        ({"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}, [], NEITHER),
        ({"volumes": [HOST], "annotations": {SAFE_TO_EVICT: "true"}}, [], NEITHER),
        *(
            (
                {"volumes": [SCRATCH, HOST], "annotations": {f"{SAFE_TO_EVICT}-local-volumes": it}},
                [],
                kept,
            )
            for it, kept in (("a", NOT_KARPENTER), ("a,b", NEITHER))
        ),
        ({"kind": "DaemonSet", "namespace": "kube-system", "volumes": [HOST]}, [0], NEITHER),
        ({"kind": "Node", "namespace": "kube-system", "volumes": [HOST]}, [], NEITHER),
        ({"namespace": "kube-system"}, [], NOT_KARPENTER),
        ({"namespace": "kube-system"}, [1], NEITHER),
        ({}, [0], BOTH),
        ({}, [1, 1], BOTH),
    ],
)
def test_each_autoscalers_reasons_to_keep_a_node(details, allowed, kept):
    pod = decode(manifest(**details), FullPod)
    budget = {"metadata": {"namespace": pod.metadata.namespace}, "spec": {"selector": {}}}
    budgets = [decode(budget | {"status": {"disruptionsAllowed": n}}, Budget) for n in allowed]
    assert tuple(keeps_its_node(pod, budgets, by_karpenter=it) for it in (False, True)) == kept


async def test_only_the_pods_that_stay_count_and_each_needs_another_node(stack):
    scheduler = Scheduler(Placer())
    for name in "ab":
        stack.add_node(name)
        feed_node(scheduler, decode(stack.node(name), Node))
    moved = stack.admin.create(PODS, manifest("moved", nodeName="a", volumes=[SCRATCH]))
    stack.admin.create(PODS, manifest("plain", nodeName="a"))
    uids = {moved["metadata"]["uid"]}
    async with connect(credentials(stack.plane, "extender")) as api:
        assert await would_be_kept(Reader(api), scheduler.view, "a", ())
        assert not await would_be_kept(Reader(api), scheduler.view, "a", uids)
        stack.admin.create(PODS, manifest("tied", nodeName="a", nodeSelector={HOSTNAME: "a"}))
        assert await would_be_kept(Reader(api), scheduler.view, "a", uids)
