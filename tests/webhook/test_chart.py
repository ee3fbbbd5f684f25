"""The chart's own admission rules, between the real kubectl and the real API server."""

import base64
import json
import subprocess
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuslice.domain import names
from gpuslice.runtime.certificates import self_signed, server_context
from gpuslice.sim.cluster import AdminError
from gpuslice.sim.installation import is_ready
from gpuslice_extender.webhook.hiding import HIDE_CARDS
from tests.install.chart import call_webhook_on_loopback, containers_of, render
from tests.stack import cards, container, limits, pod_manifest
from tests.support import kinds
from tests.support.cluster import CRDS, MUTATING_WEBHOOKS, NAMESPACES
from tests.support.wait import eventually
from tests.support.workloads import TRAINER, ray_cluster, runtime, train_job

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
POLICY = {
    "ValidatingAdmissionPolicy": f"{ADMISSION}/validatingadmissionpolicies",
    "ValidatingAdmissionPolicyBinding": f"{ADMISSION}/validatingadmissionpolicybindings",
}
CONTAINER = "/spec/containers/0"
VOID = {"name": names.VISIBLE_DEVICES_ENV, "value": "void"}


class Installed:
    def __init__(self, stack, *settings):
        self.stack, self.admin = stack, stack.admin
        objects = render(*settings)
        for (kind, name), manifest in objects.items():
            if kind == "MutatingWebhookConfiguration":
                self.admin.create(MUTATING_WEBHOOKS, manifest)
            elif kind in POLICY and name == "gpuslice-routed-pods":
                self.admin.create(POLICY[kind], manifest)
        call_webhook_on_loopback(self.admin, stack.webhook_port)
        command, _, *flags = containers_of(objects["Deployment", "gpuslice-webhook"])[0]["args"]
        self.webhook = stack.start(command, f"--listen=127.0.0.1:{stack.webhook_port}", *flags)
        self.webhook.wait_until(lambda: is_ready(stack.webhook_port, tls=True))

    def kubectl(self, manifest, *arguments):
        """The object as stored, or None, and what kubectl warned of."""
        plane = self.stack.plane
        command = [plane.binaries / "kubectl", f"--kubeconfig={plane.kubeconfig}", *arguments]
        command += ["-f-", "-ojson", "--validate=false", f"--cache-dir={plane.directory}/kubectl"]
        done = subprocess.run(
            command, input=json.dumps(manifest), capture_output=True, text=True, check=False
        )
        return json.loads(done.stdout) if done.returncode == 0 else None, done.stderr

    def try_out(self, manifest, namespace="default"):
        return self.kubectl(manifest, "create", "--dry-run=server", f"-n={namespace}")


@pytest.fixture
def install(stack):
    yield lambda *settings: Installed(stack, *settings)
    for path in reversed(POLICY.values()):
        stack.admin.delete(f"{path}/gpuslice-routed-pods")
    stack.admin.delete(MUTATING_WEBHOOKS)

    def lifted():
        with suppress(AdminError):
            return stack.submit("unrouted", gpu=1, spec={"schedulerName": "other"})

    eventually(lifted)


def pod(name="p", *containers, scheduler="default-scheduler", spec=None, **details):
    spec = {"schedulerName": scheduler} | (spec or {})
    return pod_manifest(name, *containers, spec=spec, **details)


def limits_of(stored, index=0):
    return stored["spec"]["containers"][index]["resources"].get("limits")


def check_applying_again(chart):
    habits = {"env": [{"name": names.VISIBLE_DEVICES_ENV, "value": "all"}]}
    own = {"tolerations": [{"key": "team", "operator": "Exists"}]}
    hami = {"nvidia": 2, "nvidia.com/gpumem": 3000, "nvidia.com/priority": 1}
    containers = (
        container("percent", gpu=30) | habits,
        container("split", gpu=100, shared=2),
        container("uneven", memory="10Gi", shared=3),
        container("hami", **hami),
        container("whole", nvidia=1),
        container("side"),
        container("side-with-habits") | {"env": [*habits["env"], {"name": "A", "value": "1"}]},
        container("alias", memory="1Gi", **{"kubernetes.io/gpu-core": 5}),
    )
    opted_in = {names.CONVERT_NVIDIA_GPU: "true"}
    for name, flags in (("client", ()), ("server", ("--server-side",))):
        manifest = pod(name, *containers, spec=own, labels=opted_in)
        first, _ = chart.kubectl(manifest, "apply", *flags)
        second, error = chart.kubectl(manifest, "apply", *flags)
        assert second and second["spec"] == first["spec"], error
        edited = pod(name, container("percent", gpu=40), *containers[1:], labels=opted_in)
        assert "Forbidden" in chart.kubectl(edited, "apply", *flags)[1]


def check_warnings_on_workloads(chart):
    def deployment(template, **metadata):
        template["metadata"]["labels"]["app"] = "a"
        spec = {"selector": {"matchLabels": {"app": "a"}}, "template": template}
        for key in ("apiVersion", "kind"):
            del template[key]
        kind = {"apiVersion": "apps/v1", "kind": "Deployment"}
        return kind | {"metadata": {"name": "d", **metadata}, "spec": spec}

    stored, told = chart.try_out(deployment(pod(memory=16384)))
    assert stored and "its pods will be refused" in told and "16384Mi" in told
    misplaced = {names.INCLUDE_MODELS: "A100"}
    assert "pod template" in chart.try_out(deployment(pod(gpu=30), annotations=misplaced))[1]
    assert chart.try_out(deployment(pod(gpu=30)))[1] == ""
    job = {"template": {"spec": pod(gpu=0)["spec"] | {"restartPolicy": "Never"}}}
    cron = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "c"}}
    cron["spec"] = {"schedule": "@daily", "jobTemplate": {"spec": job}}
    assert "0 asks for nothing" in chart.try_out(cron)[1]


@contextmanager
def served(chart, *objects):
    crds = [f"{CRDS}/{it['kind'].lower()}s.{it['apiVersion'].split('/')[0]}" for it in objects]
    for each in objects:
        kinds.install(chart.admin, each["apiVersion"], each["kind"])
    yield
    for crd in crds:
        chart.admin.delete(crd)


def check_operators_that_count(chart):
    """It ends with the webhook down."""

    def create(manifest, *flags):
        path = kinds.path_of(manifest["apiVersion"], manifest["kind"])
        return chart.admin.create("?".join([path, *flags]), manifest)

    def job(framework, **amounts):
        return train_job(framework, runtime_kind="TrainingRuntime", **amounts)

    mpi, xgboost = (runtime(it, kind="TrainingRuntime") for it in ("mpi", "xgboost"))
    with served(chart, ray_cluster(), job("mpi"), mpi):
        create(mpi)
        create(xgboost)
        (group,) = create(ray_cluster(gpu=30))["spec"]["workerGroupSpecs"]
        assert group["rayStartParams"] == {"num-gpus": "1"}
        stored = create(job("mpi", gpu=200))
        assert stored["spec"]["trainer"]["numProcPerNode"] == 2
        again = job("mpi", gpu=200) | {"metadata": stored["metadata"]}
        path = f"{kinds.path_of(TRAINER, 'TrainJob')}/train"
        assert chart.admin.request("PUT", path, again)["spec"] == stored["spec"]
        with pytest.raises(AdminError, match="number of XGBoost workers"):
            create(job("xgboost", gpu=30), "dryRun=All")

        assert "Traceback" not in chart.webhook.output()
        chart.webhook.kill()
        chart.admin.patch(path, {"spec": {"suspend": True}})
        chart.admin.delete(path)
        cluster = f"{kinds.path_of('ray.io/v1', 'RayCluster')}/ray"
        chart.admin.patch(cluster, {"spec": {"suspend": True}})
        chart.admin.delete(cluster)
        for manifest in (job("mpi", gpu=30), ray_cluster(gpu=30)):
            with pytest.raises(AdminError, match="failed calling webhook"):
                create(manifest)
        for manifest in (job("mpi", cpu=1), ray_cluster(cpu=1), ray_cluster(nvidia=1)):
            assert create(manifest, "dryRun=All")["spec"] == manifest["spec"]
            assert create(manifest | {"spec": {}}, "dryRun=All")


def check_limit_ranges(chart):
    def namespace(name, **item):
        chart.admin.create(NAMESPACES, {"metadata": {"name": name}})
        spec = {"limits": [{"type": "Container", **item}]}
        path = f"{NAMESPACES}/{name}/limitranges"
        chart.admin.create(path, {"metadata": {"name": "caps"}, "spec": spec})
        return lambda *containers, **amounts: chart.try_out(pod("p", *containers, **amounts), name)

    def refused(outcome, fix):
        stored, told = outcome
        assert stored is None and "LimitRange 'caps'" in told and fix in told, told

    thirty = limits(core=30, ratio=30, shared=1)
    capped = namespace("capped", max=limits(ratio=50), default=limits(ratio=0))
    stored, _ = capped(container(gpu=30), container("side"))
    assert [limits_of(stored), limits_of(stored, 1)] == [thirty, limits(ratio=0)]
    assert capped(cpu=1)[0]["spec"]["schedulerName"] == "default-scheduler"
    refused(capped(gpu=60), "at most")
    refused(capped(memory="70Gi"), "ask for memory with that")

    assert limits_of(namespace("only-max", max=limits(ratio=50))(gpu=30)[0]) == thirty
    both = limits(ratio=50, memory="8Gi")
    either = namespace("either", max=both, default=dict.fromkeys(both, "0"))
    assert limits_of(either(memory="4Gi")[0]) == limits(memory="4Gi", ratio=0, shared=1)

    defaulted = namespace("defaulted", default=limits(gpu=30))
    assert limits_of(defaulted()[0]) == thirty
    assert limits_of(defaulted(memory="1Gi")[0]) == limits(memory="1Gi", shared=1)
    compute = namespace("compute", default=limits(core=30))
    assert limits_of(compute(ratio=30)[0]) == thirty
    refused(compute(cpu=1), "to 0")
    refused(namespace("shorthand", max=limits(gpu=50))(gpu=30), names.GPU_MEMORY_RATIO)
    refused(namespace("per-pod", type="Pod", max=limits(gpu=50))(gpu=30), "does not keep")
    whole = namespace("whole-cards", max=limits(nvidia=1), default=limits(nvidia=0))
    refused(whole(gpu=400), "bounds nvidia.com/gpu")


@contextmanager
def another_webhook(admin, name, patch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            review["response"] = {
                "uid": review.pop("request")["uid"],
                "allowed": True,
                "patchType": "JSONPatch",
                "patch": base64.b64encode(json.dumps(patch).encode()).decode(),
            }
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review).encode())

    certificate, context = self_signed(frozenset({"127.0.0.1"}), timedelta(1)), server_context()
    certificate.load_into(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = {
            "url": f"https://127.0.0.1:{server.server_port}",
            "caBundle": base64.b64encode(certificate.pem).decode(),
        }
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        hook = {
            "name": "adds.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": client,
            "objectSelector": {"matchLabels": {"by": name}},
            "rules": [rule | {"operations": ["CREATE"]}],
        }
        admin.create(MUTATING_WEBHOOKS, {"metadata": {"name": name}, "webhooks": [hook]})
        yield
        server.shutdown()


def check_later_webhooks(chart):
    patch = [{"op": "add", "path": f"{CONTAINER}/resources", "value": {"limits": limits(gpu=30)}}]
    with another_webhook(chart.admin, "spark-operator", patch):
        manifest = pod(labels={"by": "spark-operator"})
        stored = eventually(lambda: (it := chart.try_out(manifest)[0]) and limits_of(it) and it)
        assert limits_of(stored) == limits(core=30, ratio=30, shared=1)
        assert stored["spec"]["schedulerName"] == names.SCHEDULER_NAME
    with another_webhook(chart.admin, "zzz", patch):
        eventually(lambda: "another webhook" in chart.try_out(pod(labels={"by": "zzz"}))[1])


def check_hiding(chart):
    def hidden(manifest, namespace="default"):
        stored, _ = chart.try_out(manifest, namespace)
        return [it["name"] for it in stored["spec"]["containers"] if VOID in it.get("env", ())]

    chart.admin.create(NAMESPACES, {"metadata": {"name": "all", "labels": {HIDE_CARDS: "false"}}})
    chart.admin.create(NAMESPACES, {"metadata": {"name": "gpuslice"}})
    with_sidecar = pod("p", container(gpu=30), container("side"))
    assert (hidden(pod()), hidden(with_sidecar)) == (["main"], ["side"])
    for namespace in ("all", "kube-system"):
        assert hidden(pod(), namespace) == hidden(with_sidecar, namespace) == []
    own = pod(labels={"app.kubernetes.io/name": "gpuslice"})
    assert (hidden(own, "gpuslice"), hidden(own)) == ([], ["main"])

    injects = [{"op": "add", "path": "/spec/containers/-", "value": container("proxy")}]
    with another_webhook(chart.admin, "zzz-mesh", injects):
        eventually(lambda: hidden(pod(labels={"by": "zzz-mesh"})) == ["main", "proxy"])
    adds = [{"op": "add", "path": f"{CONTAINER}/resources", "value": {"limits": limits(nvidia=1)}}]
    with another_webhook(chart.admin, "zzz-gpu", adds):
        eventually(lambda: hidden(pod(labels={"by": "zzz-gpu"})) == [])
    for name in ("zzz-mesh", "zzz-gpu"):
        chart.admin.delete(f"{MUTATING_WEBHOOKS}/{name}")

    other = {"name": "A", "value": "1"}
    habit = container("habit") | {"env": [VOID | {"value": "all"}, other]}
    for name, flags in (("cpu-client", ()), ("cpu-server", ("--server-side",))):
        manifest = pod(name, container() | {"env": [other]}, container("bare"), habit)
        first, told = chart.kubectl(manifest, "apply", *flags)
        assert "'habit' asks for no GPU" in told
        second, error = chart.kubectl(manifest, "apply", *flags)
        assert second and second["spec"] == first["spec"], error
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}}
    job["spec"] = {"template": {"spec": {"containers": [habit], "restartPolicy": "Never"}}}
    assert "'habit' asks for no GPU" in chart.try_out(job)[1]


def test_default_values(install, stack):
    stack.add_gpu_node("n", gpus=cards("n", 16), by_agent=True)
    chart = install()
    assert names.CONVERT_NVIDIA_GPU in chart.try_out(pod(nvidia=1))[1]
    assert "did you mean nvidia.com/gpucores" in chart.try_out(pod(**{"nvidia.com/gpucore": 1}))[1]
    assert "resources.limits" in chart.try_out(pod(annotations={names.GPU: "30"}))[1]
    check_applying_again(chart)
    check_warnings_on_workloads(chart)
    check_limit_ranges(chart)
    check_hiding(chart)
    check_later_webhooks(chart)
    check_operators_that_count(chart)


def test_a_cluster_that_converts_everything_but_another_schedulers_pods(install):
    chart = install("webhook.convertNvidiaGpu=true", "webhook.leaveSchedulers={koord-scheduler}")
    assert limits_of(chart.try_out(pod(nvidia=1))[0]) == limits(core=100, ratio=100, shared=1)
    out = {names.CONVERT_NVIDIA_GPU: "false"}
    chart.admin.create(NAMESPACES, {"metadata": {"name": "out", "labels": out}})
    for stored, told in (
        chart.try_out(pod(nvidia=1), "out"),
        chart.try_out(pod(nvidia=1, labels=out)),
    ):
        assert (limits_of(stored), told) == (limits(nvidia=1), "")

    chart.webhook.kill()
    stored, _ = chart.try_out(pod(scheduler="koord-scheduler", gpu=30))
    assert (limits_of(stored), stored["spec"]["schedulerName"]) == (
        limits(gpu=30),
        "koord-scheduler",
    )
