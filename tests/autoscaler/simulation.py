"""What an autoscaler would conclude from stand-ins, worked out by a stock kube-scheduler.

They too try pods by its filters, on the real nodes and on copies of a template.
"""

from copy import deepcopy

import yaml

from gpuslice.cli.text.node_template import aws
from gpuslice.reports.autoscaling.node_template import template_of_type
from tests.support.cluster import NAMESPACES, NODES
from tests.support.wait import eventually

STAND_INS = f"{NAMESPACES}/kube-system/pods"
_COPIES = f"{NAMESPACES}/simulation/pods"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_STOCK = {
    "apiVersion": "kubescheduler.config.k8s.io/v1",
    "kind": "KubeSchedulerConfiguration",
    "leaderElection": {"leaderElect": False},
    "clientConnection": {"qps": 1000, "burst": 1000},
    "profiles": [
        {"schedulerName": "stock", "plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}
    ],
}


def tags_of(node_type, part):
    prefix = f"k8s.io/cluster-autoscaler/node-template/{part}/"
    tags = yaml.safe_load(aws(template_of_type(node_type)))
    return {key.removeprefix(prefix): it for key, it in tags.items() if key.startswith(prefix)}


def is_unschedulable(pod):
    """Their test for a pod that wants a node."""
    conditions = [
        (it["type"], it["status"], it.get("reason")) for it in pod["status"].get("conditions", ())
    ]
    placed = pod["spec"].get("nodeName") or pod["status"].get("nominatedNodeName")
    return ("PodScheduled", "False", "Unschedulable") in conditions and not placed


class Simulation:
    def __init__(self, stack):
        self.stack, self.admin, self._made = stack, stack.admin, 0
        stack.add_namespace("simulation")
        stack.plane.start_scheduler(yaml.safe_dump(_STOCK))

    def stand_ins(self, count):
        def settled():
            pods = self.admin.list(STAND_INS)
            assert len(pods) == count
            return all(map(is_unschedulable, pods)) and [pods]

        return eventually(settled, 20)[0]

    def left_over(self, pods, nodes, node_type="h100:8", labels=None):
        """How many of the pods fit nowhere, once there are this many new nodes."""
        self._made += 1
        added = [f"template-{self._made}-{at}" for at in range(nodes)]
        for name in added:
            labelled = tags_of(node_type, "label") | (labels or {})
            self.stack.add_node(name, tags_of(node_type, "resources"), labelled)
        for index, pod in enumerate(pods):
            labels = pod["metadata"].get("labels", {})
            metadata = {"name": f"copy-{self._made}-{index}", "labels": labels}
            spec = deepcopy(pod["spec"]) | {"schedulerName": "stock"}
            # The extender labels a bound copy as a pod with slices. An autoscaler binds none.
            for term in spec["affinity"]["podAntiAffinity"][REQUIRED]:
                if term.get("namespaceSelector") == {}:
                    term |= {"namespaceSelector": None, "namespaces": ["default"]}
            self.admin.create(_COPIES, {"metadata": metadata, "spec": spec})

        def tried():
            copies = self.admin.list(_COPIES)
            refused = [it for it in copies if "nodeName" not in it["spec"]]
            total = f"/{len(self.admin.list(NODES))} nodes"
            assert all(total in it["status"]["conditions"][0]["message"] for it in refused)
            return [len(refused)]

        (count,) = eventually(tried, 20)
        self.admin.delete(_COPIES)
        for name in added:
            self.admin.delete(f"{NODES}/{name}")
        return count
