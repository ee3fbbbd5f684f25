"""The chart's own agent pod on a real node, with the other components beside it."""

import json
import sys
from pathlib import Path

from gpuslice.domain import names
from gpuslice.kube.devices import DETAILS_ANNOTATION
from tests.accounts import NAMESPACE, credentials
from tests.install.chart import CHART, render
from tests.platforms.standin_toolkit import DRIVER_STATE
from tests.stack import allocated
from tests.support import kubelet as real
from tests.support.cluster import DEVICES, NAMESPACES, NODES, PODS, RUNTIME_CLASSES
from tests.support.image import PYTHON_IMAGE, python_files
from tests.support.wait import eventually

DAEMON_SETS = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets"
_LOOK = (
    "ls /dev/nvidia* /usr/lib*/libcuda.so.1 /usr/local/nvidia/*/libcuda.so.1 2>/dev/null; echo end"
)


class Site:
    def __init__(self, stack, node):
        self.stack, self.node, self.admin = stack, node, stack.admin
        python = str(Path(sys.executable).resolve())
        # A virtual environment links to some other name of the interpreter.
        aliases = {"bin/python3", *(str(it) for it in Path(python).parent.glob("python*"))}
        node.load_image(PYTHON_IMAGE, python_files(), **dict.fromkeys(aliases - {python}, python))
        taint = {"key": names.NVIDIA_GPU, "value": "present", "effect": "NoSchedule"}
        self.admin.patch(
            f"{NODES}/{node.name}",
            {"metadata": {"labels": {"gpuslice.io/enabled": "true"}}, "spec": {"taints": [taint]}},
        )
        stack.start("reconciler")
        stack.start_webhook()
        stack.start_scheduling()

    def install(self, *settings, component="agent"):
        """No DaemonSet controller runs, so we make its pod. Ours has this checkout for an image."""
        image, _, tag = PYTHON_IMAGE.partition(":")
        objects = render(
            f"image.repository={image},image.tag={tag}", *settings, namespace=NAMESPACE
        )
        self.admin.apply(RUNTIME_CLASSES, objects["RuntimeClass", "gpuslice-nvidia"])
        daemon_set = self.admin.apply(DAEMON_SETS, objects["DaemonSet", f"gpuslice-{component}"])
        spec = daemon_set["spec"]["template"]["spec"]
        (main,) = spec["containers"]
        main["command"] = [sys.executable, "-m", "gpuslice"]
        kubeconfig = credentials(self.stack.plane, "agent", self.node.name)
        main["env"].append({"name": "KUBECONFIG", "value": str(kubeconfig)})
        for at, path in enumerate({sys.prefix, str(CHART.parent), str(kubeconfig.parent)}):
            main["volumeMounts"].append({"name": f"test-{at}", "mountPath": path, "readOnly": True})
            spec["volumes"].append({"name": f"test-{at}", "hostPath": {"path": path}})
        if self.node.path(DRIVER_STATE).exists():
            main["volumeMounts"].append({"name": "driver", "mountPath": DRIVER_STATE})
            spec["volumes"].append({"name": "driver", "hostPath": {"path": DRIVER_STATE}})
        self._run(component, daemon_set, spec)

    def deliver_library(self, *settings):
        objects = render(*settings, namespace=NAMESPACE)
        daemon_set = self.admin.apply(DAEMON_SETS, objects["DaemonSet", "gpuslice-library"])
        self._run("library", daemon_set, daemon_set["spec"]["template"]["spec"])

    def _run(self, component, daemon_set, spec):
        spec |= {"nodeName": self.node.name, "hostNetwork": True}
        owner = {key: daemon_set["metadata"][key] for key in ("name", "uid")}
        owner |= {"apiVersion": "apps/v1", "kind": "DaemonSet"}
        pods = f"{NAMESPACES}/{NAMESPACE}/pods"
        earlier = f"{pods}?fieldSelector=metadata.name={component}"
        self.admin.delete(earlier, grace_seconds=None)
        eventually(lambda: not self.admin.list(earlier), 40)
        self.admin.create(
            pods, {"metadata": {"name": component, "ownerReferences": [owner]}, "spec": spec}
        )

    def details(self):
        device = self.admin.get(f"{DEVICES}/{self.node.name}")
        return json.loads(device["metadata"]["annotations"][DETAILS_ANNOTATION])

    def wait_for_slots(self, slots="200"):
        def offered():
            return self.stack.node(self.node.name)["status"]["allocatable"][names.GPU_SHARED]

        eventually(lambda: offered() == slots, 90, 0.2)

    def sees(self, name, limits=None, card=None, env=(), script=_LOOK, spec=None, **details):
        """Run a pod, and return the device nodes and libraries that it has."""
        main = real.container("main", limits, f"{script}; exec sleep 3600") | details
        main["env"] = [{"name": key, "value": value} for key, value in dict(env).items()]
        manifest = real.pod(name, main, **(spec or {}))
        if card:
            manifest["metadata"]["annotations"] = {names.INCLUDE_UUIDS: card}
        if not limits:
            manifest["spec"]["nodeName"] = self.node.name
        self.admin.create(PODS, manifest)
        assert list(allocated(self.stack.bound(name, 60))) == ([card] if card else [])
        lines = eventually(
            lambda: (it := self.node.output(name, "main").split())[-1] == "end" and it, 60
        )
        return lines[:-1]

    def doctor(self, *flags):
        """Each check's findings, as text."""
        doctor = self.stack.start("doctor", "--output=json", *flags)
        code = doctor.wait(100)
        findings = {c["name"]: c["findings"] for c in json.loads(doctor.output())}
        assert code == any(f["severity"] == "fault" for each in findings.values() for f in each)
        return {
            name: " ".join(f"{f['severity']}: {f['problem']}" for f in each)
            for name, each in findings.items()
        }
