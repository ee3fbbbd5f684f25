"""The changelog's steps from the last release and back, under running pods: `make test-upgrade`.

Helm, the API server and the kubelet are real. Each component is a process of this host, with the
code of its release and the arguments and the account that Helm has given it.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from gpuslice.sim.cluster import Child, free_port
from gpuslice.sim.installation import is_ready
from tests.install.chart import CHART, account_kubeconfig, containers_of
from tests.stack import allocated, limits
from tests.support import kubelet as real
from tests.support.cluster import NAMESPACES, PODS
from tests.support.versions import NEWEST, new_control_plane
from tests.support.wait import eventually

pytestmark = pytest.mark.upgrade
LAST_RELEASE, LAST_COMMIT = "0.2.0", "4307496"
CHECKOUT, NAMESPACE = CHART.parent, "gpuslice"
APPS = f"/apis/apps/v1/namespaces/{NAMESPACE}"


@pytest.fixture
def control_plane(tmp_path):
    with new_control_plane(tmp_path / "control-plane") as plane:
        yield plane


@pytest.fixture
def version():
    return NEWEST


def steps(title):
    section = (CHECKOUT / "CHANGELOG.md").read_text().partition(f"### {title} {LAST_RELEASE}\n")[2]
    blocks = re.findall(r"(?s)```sh\n(.*?) *```", section.partition("\n#")[0])
    return [textwrap.dedent(it) for it in blocks]


class Cluster(ExitStack):
    def __init__(self, stack, kubelet, directory):
        super().__init__()
        self.stack, self.kubelet, self.directory = stack, kubelet, directory
        self.running, self.processes, self.started = {}, {}, 0
        self.old = directory / "old"
        self.old.mkdir()
        archive = subprocess.check_output(["git", "archive", LAST_COMMIT], cwd=CHECKOUT)
        subprocess.run(["tar", "-x"], input=archive, cwd=self.old, check=True)
        shutil.copytree(CHART, directory / "manifests")
        for root in (self.old, directory):
            # There is no Service network here.
            file = root / "manifests" / "templates" / "admission.yaml"
            url = rf"url: https://127.0.0.1:{stack.webhook_port}\1"
            file.write_text(re.sub(r"(?m)service: \{.*path: (.*)\}$", url, file.read_text()))

    def shell(self, line):
        path = f"{Path(sys.executable).parent}:{self.stack.plane.binaries}:{os.defpath}"
        variables = {"PATH": path, "KUBECONFIG": str(self.stack.plane.kubeconfig)}
        done = subprocess.run(
            ["sh", "-c", line],
            cwd=self.directory,
            env=os.environ | variables | code_in(CHECKOUT),
            capture_output=True,
            text=True,
            check=False,
        )
        return done.returncode, done.stdout + done.stderr

    def do(self, line):
        status, said = self.shell(line)
        assert status == 0, f"{line}\n{said}"
        return said

    def roll(self):
        """Replaces the components one at a time, the agent first, and pauses after each."""
        admin = self.stack.admin
        workloads = [*admin.list(f"{APPS}/daemonsets"), *admin.list(f"{APPS}/deployments")]
        by_name = {it["metadata"]["name"].removeprefix("gpuslice-"): it for it in workloads}
        for component in self.running.keys() - by_name.keys():
            self._stop(component)
        for component, workload in by_name.items():
            self._stop(component)
            self._start(component, containers_of(workload)[0])
            yield component

    def _stop(self, component):
        for child in self.running.pop(component, ()):
            child.stop(grace=30)
            assert "Traceback" not in child.output(), child.output()

    def _start(self, component, container):
        stack, node = self.stack, self.kubelet.name if component == "agent" else None
        port = stack.webhook_port if component == "webhook" else free_port()
        kubeconfig = account_kubeconfig(stack.plane, NAMESPACE, component, node)
        arguments = [
            re.sub(r"=:\d+$", f"=127.0.0.1:{port}", it).replace(":8888", f":{stack.extender_port}")
            for it in container["args"]
        ]
        if node:
            arguments += [f"--node-name={node}", f"--kubelet-dir={self.kubelet.kubelet_dir}"]
        self.started += 1
        child = Child(
            [sys.executable, "-P", "-m", "gpuslice", *arguments, f"--kubeconfig={kubeconfig}"],
            self.directory / f"{self.started}-{component}.log",
            code_in(self.old if container["image"].endswith(LAST_RELEASE) else CHECKOUT),
        )
        self.running[component] = [self.enter_context(child)]
        if component == "scheduler":
            stored = stack.admin.get(f"{NAMESPACES}/{NAMESPACE}/configmaps/gpuslice-scheduler")
            text = stored["data"]["scheduler.yaml"].replace(":8888", f":{stack.extender_port}")
            config = yaml.safe_load(text) | {"clientConnection": {"kubeconfig": str(kubeconfig)}}
            self.running[component].insert(0, stack.plane.start_scheduler(yaml.safe_dump(config)))
        child.wait_until(lambda: is_ready(port, tls=component == "webhook"), 120)

    def submit(self, name, metadata=None, **amounts):
        manifest = real.pod(name, real.container("main", limits(**amounts)))
        manifest["metadata"] |= metadata or {}
        self.stack.admin.create(PODS, manifest)

    def note(self, *pods):
        """Once they run. From then on they must keep their processes and their slices."""
        for name in pods:
            eventually(lambda it=name: self.stack.pod(it)["status"]["phase"] == "Running", 120)
            self.processes[name] = self.kubelet.pid(name), allocated(self.stack.pod(name))

    def check(self):
        """The last free memory can be had, no more than that, and no pod is disturbed."""
        stack, name = self.stack, f"newcomer-{self.started}"
        self.submit(name, memory="8Gi")
        self.note(name)
        assert stack.why_waiting("too-big")
        granted = Counter()
        for pod in (it for it in stack.admin.list(PODS) if "nodeName" in it["spec"]):
            own, (status,) = pod["metadata"], pod["status"]["containerStatuses"]
            assert (self.kubelet.pid(own["name"]), allocated(pod)) == self.processes[own["name"]]
            assert (status["restartCount"], own.get("deletionTimestamp")) == (0, None)
            granted.update({card: size for card, (_, size) in allocated(pod).items()})
        assert {it["metadata"]["name"] for it in stack.admin.list(PODS)} == {
            *self.processes,
            "too-big",
        }
        assert sorted(granted.values()) == [80 * GI] * 2
        self.remove(name)

    def remove(self, name):
        self.stack.delete(name)
        del self.processes[name]


def code_in(root):
    folders = (root / it for it in ("", "extender", "reconciler", "nodeagent"))
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def test_running_pods_outlast_an_upgrade_and_the_way_back(stack, kubelet, tmp_path):
    (doctor, upgrade), (listing, rollback) = steps("Upgrading from"), steps("Going back to")
    with Cluster(stack, kubelet, tmp_path) as cluster:
        cluster.do(
            "helm install gpuslice old/manifests -n gpuslice --create-namespace"
            " --set agent.simulate=a100-80gb:2"
        )
        assert len([*cluster.roll()]) == 4
        gang = {"annotations": {names.GANG_NAME: "ring", names.GANG_SIZE: "2"}}
        cluster.submit("whole", gpu=100)
        cluster.submit("share", gpu=30)
        cluster.submit("notebook", memory="16Gi")
        for name in ("ring-0", "ring-1"):
            cluster.submit(name, gang, memory="16Gi")
        cluster.note("whole", "share", "notebook", "ring-0", "ring-1")
        cluster.submit("too-big", memory="9Gi")
        cluster.check()

        cluster.do(doctor)
        cluster.do(upgrade)
        for _ in cluster.roll():
            cluster.check()
        cluster.do(doctor)

        # A pod of the old release can use what is new. The way back must find each such pod.
        cluster.do("gpuslice resize notebook --memory 18Gi --wait 60")
        cluster.submit("burst", {"annotations": {names.MEMORY_LIMIT: "4Gi"}}, memory="2Gi")
        cluster.submit("labelled", memory="2Gi")
        cluster.note("burst", "labelled")
        cluster.do(f"kubectl label pod labelled {names.OPPORTUNISTIC}=true")
        listed = [line.split()[1] for line in cluster.do(listing).splitlines()[1:]]
        assert listed == ["burst", "labelled", "notebook"]
        stack.delete("too-big")
        for name in listed:
            cluster.remove(name)
        cluster.submit("later", memory="16Gi")
        cluster.note("later")
        cluster.submit("too-big", memory="9Gi")

        cluster.do(rollback)
        for _ in cluster.roll():
            cluster.check()
        release = json.loads(cluster.do("helm list -n gpuslice -o json"))
        assert [it["app_version"] for it in release] == [LAST_RELEASE]
