"""Build the image, and run the chart's own pods from it on a real kubelet: `make test-image`.

The node has no pod network, so the pods share its private loopback and Services are relayed.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpuslice.domain import names
from tests.install.chart import CHART, call_webhook_on_loopback, helm
from tests.stack import allocated
from tests.support import kubelet as real
from tests.support.cluster import DEVICES, MUTATING_WEBHOOKS, NODES, PODS
from tests.support.versions import NEWEST, new_control_plane
from tests.support.wait import eventually

pytestmark = pytest.mark.image
HERE = Path(__file__).parent
SETTINGS = (
    "image.repository=localhost/gpuslice,image.tag=test,image.pullPolicy=Never,"
    "scheduler.image.repository=localhost/kube-scheduler,scheduler.image.tag=test,"
    "scheduler._replicas=1,webhook.replicas=1,reconciler.replicas=1,agent.simulate=a100-80gb:2"
)
STOCK_SCHEDULER = "{apiVersion: kubescheduler.config.k8s.io/v1, kind: KubeSchedulerConfiguration}"


@pytest.fixture
def control_plane(tmp_path):
    with new_control_plane(tmp_path / "control-plane", controllers=True) as plane:
        plane.start_scheduler(STOCK_SCHEDULER)
        yield plane


@pytest.fixture
def version():
    return NEWEST


def load_images(kubelet, directory):
    scheduler = kubelet.plane.binaries / "kube-scheduler"
    subprocess.run(["sh", HERE / "build.sh", directory, scheduler], check=True)
    for archive in directory.glob("*.tar"):
        load = ["ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=overlayfs", archive]
        subprocess.run(kubelet._inside(*load), check=True)
        print(f"{archive.name}: {archive.stat().st_size >> 20} MiB")
        archive.unlink()


def relay_services(kubelet, socket_dir, webhook_port):
    relay = ["env", f"PYTHONPATH={HERE.parents[1]}", sys.executable, HERE / "service_relay.py"]
    kubelet._start("services", kubelet._inside(*relay, str(kubelet.plane.port)))
    bridge = [sys.executable, "-P", HERE.parent / "support" / "bridge.py"]
    socket = socket_dir / "webhook.sock"
    kubelet._start("webhook-inside", kubelet._inside(*bridge, socket, "9443"))
    kubelet._start("webhook-outside", [*bridge, str(webhook_port), socket])


def chart_on_the_nodes_network(directory):
    helpers = shutil.copytree(CHART, directory) / "templates" / "_helpers.tpl"
    helpers.write_text(
        re.sub("(?m)^priorityClassName:", r"hostNetwork: true\n\g<0>", helpers.read_text())
    )
    return directory


def test_the_chart_runs_from_the_image(stack, kubelet, socket_dir, tmp_path):
    admin = stack.admin
    load_images(kubelet, tmp_path)
    relay_services(kubelet, socket_dir, stack.webhook_port)
    release = ("gpuslice", "--namespace=gpuslice", f"--kubeconfig={stack.plane.kubeconfig}")
    chart = chart_on_the_nodes_network(tmp_path / "chart")
    admin.patch(
        f"{NODES}/{kubelet.name}", {"metadata": {"labels": {"gpuslice.io/enabled": "true"}}}
    )
    helm(
        "install", *release, chart, "--create-namespace", f"--set={SETTINGS}", "--wait", timeout=400
    )
    call_webhook_on_loopback(admin, stack.webhook_port)
    eventually(lambda: stack.start("doctor").wait(60) == 0, 90, interval=2)

    example = yaml.safe_load((CHART / "examples" / "share.yaml").read_text())
    main = real.container("main") | {"resources": example["spec"]["containers"][0]["resources"]}
    admin.create(PODS, real.pod("share", main))
    (card,) = allocated(stack.bound("share", 60))
    seen = eventually(lambda: (env := kubelet.environment("share", "main"))["PATH"] and env, 60)
    assert (seen[names.VISIBLE_DEVICES_ENV], seen[names.CORE_PERCENT_ENV]) == (card, "30")
    pods = admin.list("/api/v1/namespaces/gpuslice/pods")
    statuses = [each for pod in pods for each in pod["status"]["containerStatuses"]]
    assert [(each["ready"], each["restartCount"]) for each in statuses] == [(True, 0)] * 5

    stack.delete("share")
    helm("uninstall", *release, "--timeout=10m", timeout=660)
    assert admin.list(MUTATING_WEBHOOKS) == admin.list(DEVICES) == []
    node = stack.node(kubelet.name)
    left = [
        *node["metadata"]["labels"],
        *node["metadata"]["annotations"],
        *node["status"]["capacity"],
    ]
    assert [key for key in left if re.search("gpuslice|koordinator|nvidia", key)] == [
        "gpuslice.io/enabled"
    ]
