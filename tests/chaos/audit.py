"""Judge a run by every version of every pod, Job and history on the API server.

It shares no accounting with the extender: it reads Koordinator's annotation and the Devices.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gpuslice.domain import names
from gpuslice.domain.quantity import parse_quantity
from tests.chaos.watch import Watch
from tests.stack import allocated
from tests.support.cluster import DEVICES

DO_NOT_DISRUPT = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
HISTORY_CAP = 1000


def workload_of(name):
    return name.partition("-")[0]


def is_terminating(pod):
    return "deletionTimestamp" in pod["metadata"]


def is_finished(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_protected(pod):
    return pod["metadata"].get("labels", {}).get(names.PREEMPTIBLE) == "false"


def conditions(stored):
    return {
        it["type"]: it.get("reason")
        for it in stored["status"].get("conditions", ())
        if it["status"] == "True"
    }


@dataclass
class Gang:
    minimum: int
    # Those that are not terminating, and of them the bound ones.
    members: list = field(default_factory=list)
    bound: list = field(default_factory=list)
    succeeded: int = 0

    @property
    def is_part_bound(self):
        return 0 < len(self.bound) < self.minimum - self.succeeded


class Audit:
    def __init__(self, plane, teams):
        """`teams` has each one's min and max in percent of a card, by namespace."""
        self._teams = teams
        self.sizes = {
            card["id"]: parse_quantity(card["resources"][names.GPU_MEMORY])
            for device in plane.admin.list(DEVICES)
            for card in device["spec"]["devices"]
        }
        self.pods = {}
        self.ever_bound = set()
        self.gangs_bound = set()
        self.completed_jobs = set()
        self._violations = []
        self._held = {}
        # By UID: pods that went by the Eviction API, and by kube-scheduler's own hand.
        self._evicted, self._deleted = {}, {}
        self._job_failures = {}
        # By namespace and key.
        self._records = defaultdict(dict)
        history = {"fieldSelector": "metadata.name=gpuslice-history"}
        self._watches = [
            Watch(plane, "/api/v1/pods", self._forget_pods, self._see_pod),
            Watch(plane, "/apis/batch/v1/jobs", lambda: None, self._see_job),
            Watch(plane, "/api/v1/configmaps", lambda: None, self._see_history, **history),
        ]

    def close(self):
        for watch in self._watches:
            watch.close()

    def lists(self):
        return [watch.lists for watch in self._watches]

    def gangs(self):
        gangs = {}
        for name, pod in dict(self.pods).items():
            if size := pod["metadata"].get("annotations", {}).get(names.GANG_SIZE):
                gang = gangs.setdefault(workload_of(name), Gang(int(size)))
                if is_finished(pod):
                    gang.succeeded += 1
                elif not is_terminating(pod):
                    gang.members.append(name)
                    gang.bound += [name] * ("nodeName" in pod["spec"])
        return gangs

    def fullness(self):
        """Of the cards, from 0 to 1, with the pods that are not terminating."""
        pods = dict(self.pods)
        staying = [it for it in dict(self._held) if it in pods and not is_terminating(pods[it])]
        return self._percent(staying) / (100 * len(self.sizes))

    def reasons(self):
        """What the history says of the pods that were seen to be evicted."""
        recorded = self._recorded()
        return Counter(recorded[uid] for uid in list(self._evicted) if uid in recorded)

    def violations(self):
        assert all(watch.thread.is_alive() for watch in self._watches)
        found, recorded = list(self._violations), self._recorded()
        for uid, pod in dict(self._evicted).items():
            metadata = pod["metadata"]
            if uid not in recorded:
                found.append(f"{metadata['name']} was evicted, and has no record")
            elif recorded[uid] == "Moved":
                if DO_NOT_DISRUPT.items() & metadata.get("annotations", {}).items():
                    found.append(f"{metadata['name']} forbids disruption, and was moved")
                if metadata.get("labels", {}).get(names.MOVABLE) != "true":
                    found.append(f"{metadata['name']} was moved without its consent")
        deleted = Counter(map(workload_of, list(self._deleted.values())))
        for job, failures in dict(self._job_failures).items():
            if failures > deleted[job]:
                found.append(f"Job {job} counted {failures - deleted[job]} eviction(s) as failures")
        return list(dict.fromkeys(found))

    def _recorded(self):
        records = [it for some in list(self._records.values()) for it in some.values()]
        return {it["victim"]["uid"]: it["reason"] for it in records}

    def _see_history(self, change, stored):
        namespace, data = stored["metadata"]["namespace"], stored.get("data", {})
        known = self._records[namespace]
        now = {key: known.get(key) or json.loads(text) for key, text in data.items()}
        # What is older than all of a full history fell to the cap. Anything else was taken back.
        oldest = min((it["time"] for it in now.values()), default="")
        was_full = len(known.keys() | now.keys()) > HISTORY_CAP
        aged = {key: it for key, it in known.items() if was_full and it["time"] <= oldest}
        self._records[namespace] = aged | now

    def _see_job(self, change, job):
        name, status = job["metadata"]["name"], job["status"]
        uncounted = status.get("uncountedTerminatedPods", {}).get("failed", ())
        failures = status.get("failed", 0) + len(uncounted)
        self._job_failures[name] = max(failures, self._job_failures.get(name, 0))
        if conditions(job).keys() & {"Failed", "FailureTarget"}:
            self._violations.append(f"Job {name} failed")
        if "Complete" in conditions(job):
            self.completed_jobs.add(name)

    def _forget_pods(self):
        self.pods, self._held = {}, {}

    def _see_pod(self, change, pod):
        name = pod["metadata"]["name"]
        self._held.pop(name, None)
        self._check_disruption(name, pod)
        if change == "DELETED":
            self.pods.pop(name, None)
            return
        self.pods[name] = pod
        if "nodeName" in pod["spec"] and not is_finished(pod):
            self.ever_bound.add(name)
            if names.GANG_SIZE in pod["metadata"].get("annotations", {}):
                self.gangs_bound.add(workload_of(name))
            self._held[name] = allocated(pod)
            self._check_cards(name, pod)
            self._check_team(name, pod["metadata"]["namespace"])

    def _check_disruption(self, name, pod):
        cause = conditions(pod).get("DisruptionTarget")
        if cause == "EvictionByEvictionAPI":
            self._evicted[pod["metadata"]["uid"]] = pod
        elif cause == "PreemptionByScheduler":
            self._deleted[pod["metadata"]["uid"]] = name
        if cause and is_protected(pod) and pod["metadata"]["namespace"] in self._teams:
            self._violations.append(f"{name} is protected, and went by {cause}")

    def _check_cards(self, name, pod):
        asks = names.GPU_SHARED in pod["spec"]["containers"][0]["resources"]["limits"]
        if asks and not self._held[name]:
            self._violations.append(f"{name} is bound with no allocation")
        for card in self._held[name]:
            shares = [held[card] for held in self._held.values() if card in held]
            core, memory = map(sum, zip(*shares, strict=True))
            if core > 100 or memory > self.sizes[card]:
                self._violations.append(f"{name} takes {card} to {core}% and {memory} bytes")

    def _check_team(self, name, team):
        if team not in self._teams:
            return
        own = [it for it in self._held if self.pods[it]["metadata"]["namespace"] == team]
        protected = [
            it for it in own if is_protected(self.pods[it]) and not is_terminating(self.pods[it])
        ]
        least, most = self._teams[team]
        for pods, limit, whose in (
            (own, most, "team"),
            (protected, least, "the protected pods of"),
        ):
            if (percent := self._percent(pods)) > limit:
                self._violations.append(f"{name} takes {whose} {team} to {float(percent)}%")

    def _percent(self, pods):
        return sum(
            max(core, 100 * memory / self.sizes[card])
            for name in pods
            for card, (core, memory) in self._held.get(name, {}).items()
        )
