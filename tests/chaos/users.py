"""What users submit and end, and the kubelet's part in ending it.

A workload's name has no dash, and the names of its pods begin with it.
"""

import contextlib
import copy
import time
from itertools import count

from gpuslice.domain import names
from gpuslice.sim.cluster import AdminError
from tests.chaos.audit import DO_NOT_DISRUPT, is_finished, is_terminating, workload_of
from tests.stack import container, pod_manifest
from tests.support.cluster import NAMESPACES
from tests.support.kinds import gang
from tests.support.wait import eventually

URGENT = {"priorityClassName": "chaos-urgent"}
MOVABLE = {names.MOVABLE: "true"}
# Workloads end when the cards are this full, or when no pod has been bound for this long.
FULL, QUIET_SECONDS = 0.8, 0.5


def random_pod(rng, name):
    def amounts():
        return rng.choice(
            [
                {"gpu": rng.choice([10, 25, 30, 50, 100])},
                {"ratio": rng.randint(5, 70)},
                {"core": rng.randint(5, 50), "memory": f"{rng.randint(1000, 30_000)}Mi"},
                {"shared": 2, "memory": f"{rng.randint(2, 24)}Gi"},
            ]
        )

    spec = dict(URGENT) if rng.random() < 0.15 else {}
    if rng.random() < 0.15:
        spec["initContainers"] = [container("init", rng.random() < 0.5, **amounts())]
    return pod_manifest(name, spec=spec, **amounts())


def bare_gang(pod, size):
    name, members = pod["metadata"]["name"], [copy.deepcopy(pod) for _ in range(size)]
    for index, member in enumerate(members):
        member["metadata"] = {"name": f"{name}-{index}", "annotations": gang(name, size)}
    return members


def path_of(pod):
    return f"{NAMESPACES}/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


class Users:
    def __init__(self, admin, audit, rng, teams):
        self._admin, self._audit, self._rng, self._teams = admin, audit, rng, teams
        self._serial = count()
        # How many pods had been bound, and since when.
        self._progress = 0, 0.0
        # The Jobs and ReplicaSets, by name: each one's path and number of pods.
        self._controllers = {}

    def add_pods(self, namespace, *manifests):
        made = set()
        # A pod is refused while the webhook is down.
        with contextlib.suppress(AdminError, OSError):
            for manifest in manifests:
                self._admin.create(f"{NAMESPACES}/{namespace}/pods", manifest)
                made.add(manifest["metadata"]["name"])
        if len(manifests) > 1:
            eventually(lambda: made <= self._audit.pods.keys(), 30, interval=0.01)
        return len(manifests)

    def add_job(self, namespace, pod, size, minimum=None, **spec):
        """At the default backoffLimit."""
        if minimum:
            pod["metadata"]["annotations"][names.GANG_SIZE] = str(minimum)
        pod["spec"]["restartPolicy"] = self._rng.choice(["Never", "OnFailure"])
        spec |= {"parallelism": size, "completions": size}
        return self._add(f"/apis/batch/v1/namespaces/{namespace}/jobs", pod, size, spec)

    def add_servers(self, namespace, pod, size):
        selected = {"app": pod["metadata"]["name"]}
        pod["metadata"]["labels"] = pod["metadata"]["labels"] | selected
        spec = {"replicas": size, "selector": {"matchLabels": selected}}
        return self._add(f"/apis/apps/v1/namespaces/{namespace}/replicasets", pod, size, spec)

    def end(self, workloads, succeeding=0.0):
        """Delete them, or with that chance let their running pods succeed."""
        pods, bare = dict(self._audit.pods), set()
        for workload in sorted(workloads):
            own = [pod for name, pod in pods.items() if workload_of(name) == workload]
            path, _ = self._controllers.get(workload, ("", 0))
            running = [it for it in own if "nodeName" in it["spec"] and not is_finished(it)]
            succeeds = running and "replicasets" not in path and self._rng.random() < succeeding
            for pod in running if succeeds else ():
                with contextlib.suppress(AdminError):
                    self._admin.patch(f"{path_of(pod)}/status", {"status": {"phase": "Succeeded"}})
            if path and not succeeds:
                del self._controllers[workload]
                self._admin.request("DELETE", path, {"propagationPolicy": "Background"})
            for pod in (it for it in own if "ownerReferences" not in it["metadata"]):
                self._delete(pod)
                bare.add(pod["metadata"]["name"])
        # Between two of the audit's lists no pod ends unseen, so it misses no fullest moment.
        eventually(lambda: not self._audit.pods.keys() & bare, 30, interval=0.01)

    def end_all(self):
        self.end({*self._controllers, *map(workload_of, list(self._audit.pods))})

    def reap(self):
        """Only what the audit has seen terminating, so it has also seen why."""
        for pod in list(self._audit.pods.values()):
            if pod["metadata"].get("deletionGracePeriodSeconds"):
                self._delete(pod)

    def churn(self, population):
        """One round: end a few workloads, and submit enough to keep some waiting.

        A gang that is part-bound is never ended here, so that only the extender can mend it.
        """
        gangs = self._audit.gangs()
        pods = {
            name: pod
            for name, pod in dict(self._audit.pods).items()
            if not (is_terminating(pod) or is_finished(pod))
            if "ownerReferences" not in pod["metadata"] or workload_of(name) in self._controllers
        }
        spared = {name for name, it in gangs.items() if it.is_part_bound}
        free = sorted(it for it in pods if workload_of(it) not in spared)
        running = [it for it in free if "nodeName" in pods[it]["spec"]]
        waiting = [it for it in free if "nodeName" not in pods[it]["spec"]]
        # Pods that end faster than others are bound would leave nothing to evict for.
        if len(self._audit.ever_bound) > self._progress[0]:
            self._progress = len(self._audit.ever_bound), time.monotonic()
        chosen = []
        if self._audit.fullness() > FULL or time.monotonic() > self._progress[1] + QUIET_SECONDS:
            self._progress = self._progress[0], time.monotonic()
            chosen += self._rng.sample(running, min(3, len(running)))
            chosen += self._rng.sample(waiting, min(2, len(waiting)))
        # Nothing replaces the lost member of a gang of bare pods.
        short = {
            name for name, it in gangs.items() if len(it.members) < it.minimum and not it.bound
        }
        done = self._audit.completed_jobs & self._controllers.keys()
        self.end({*map(workload_of, chosen), *done, *(short - self._controllers.keys())}, 0.3)
        bare = sum("ownerReferences" not in it["metadata"] for it in pods.values())
        room = min(8, population - bare - sum(size for _, size in self._controllers.values()))
        while room > 0:
            room -= self._add_any()

    def _add_any(self):
        rng = self._rng
        pod, namespace = (
            random_pod(rng, f"p{next(self._serial)}"),
            rng.choice(["default", "default", *self._teams]),
        )
        kind = rng.choices(
            ["pod", "bare gang", "job", "servers", "gang", "elastic gang"], [55, 9, 12, 12, 6, 6]
        )[0]
        size, metadata = rng.randint(2, 4), pod["metadata"]
        if kind == "bare gang":
            members = bare_gang(pod, size)
            if rng.random() < 0.3:
                members[0]["spec"] |= {"containers": [container(cpu=1)], "initContainers": []}
            return self.add_pods(namespace, *members)
        if kind == "gang":
            mode = rng.choice(["Indexed", "NonIndexed"])
            return self.add_job(namespace, pod, size, size, completionMode=mode)
        if kind == "elastic gang":
            return self.add_job(namespace, pod, size + 2, 2)
        if namespace in self._teams and rng.random() < 0.15:
            metadata["labels"][names.PREEMPTIBLE] = "false"
        if kind == "pod":
            return self.add_pods(namespace, pod)
        if rng.random() < 0.8:
            metadata["labels"] |= MOVABLE
        if rng.random() < 0.2:
            metadata["annotations"] |= [rng.choice(list(DO_NOT_DISRUPT.items()))]
        return (self.add_job if kind == "job" else self.add_servers)(namespace, pod, size - 1)

    def _add(self, path, pod, size, spec):
        name = pod["metadata"].pop("name")
        self._audit.completed_jobs.discard(name)
        template = {key: pod[key] for key in ("metadata", "spec")}
        self._admin.create(
            path, {"metadata": {"name": name}, "spec": spec | {"template": template}}
        )
        self._controllers[name] = f"{path}/{name}", size
        return size

    def _delete(self, pod):
        with contextlib.suppress(AdminError):
            self._admin.delete(path_of(pod))
