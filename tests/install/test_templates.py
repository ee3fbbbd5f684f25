import tomllib

import pytest
import typer
import yaml

from gpuslice.cli import app
from gpuslice.kube.elastic_quotas import QUOTA_KINDS
from gpuslice_extender.scheduler_config import scheduler_config
from tests.install.chart import CHART, containers_of, helm, render
from tests.support.cluster import CRDS

EVERYTHING = (
    "agent.mig=true",
    "agent.isolation=hami-core",
    "agent.evictOverGrant=true",
    "agent.nvidiaPluginLabel=app=nvidia",
    "agent.runtimeClassName=nvidia",
    "agent.platform=openshift",
    "agent.unifiedMemory=96Gi",
    "scheduler.featureGates.DRAConsumableCapacity=true",
    "extender.autoscaler=true",
    "mps.enabled=true",
    "page.enabled=true",
    "page.clusterName=west: 1",
    "page.tlsSecret=gpus-tls",
    "tokens.perNode=6000",
    "webhook.certManager.enabled=true",
    "monitoring.serviceMonitor=true",
    "monitoring.alerts=true",
    "monitoring.dashboard=true",
)


def workloads(objects):
    kinds = ("Deployment", "DaemonSet", "Job")
    return {name: each for (kind, name), each in objects.items() if kind in kinds}


def test_the_chart_lints_and_its_schema_catches_mistakes():
    helm("lint", "--strict", "--kube-version=1.34.3", CHART)
    for mistake in ("extender.nodePolicy=pack", "webhook.replica=3", "scheduler._replicas=0"):
        with pytest.raises(AssertionError, match="schema"):
            render(mistake)


def test_the_scheduler_follows_the_cluster_and_has_the_printed_config():
    objects = render(version="v1.35.2-gke.100")
    assert containers_of(objects["Deployment", "gpuslice-scheduler"])[1]["image"].endswith(
        ":v1.35.2"
    )
    config = yaml.safe_load(objects["ConfigMap", "gpuslice-scheduler"]["data"]["scheduler.yaml"])
    assert config["clientConnection"] == {"qps": 1000, "burst": 1000}
    assert config == scheduler_config(
        "http://127.0.0.1:8888", lease=("gpuslice", "gpuslice-scheduler"), dedicated=True
    )


@pytest.mark.parametrize(
    ("cluster", "tag", "passed"),
    [
        ("1.34.3", "", ["InPlacePodVerticalScaling"]),
        ("v1.38.0-eks-1", "", []),
        ("1.35.0", "v1.33.2-eks-1", ["InPlacePodVerticalScaling", "SchedulerQueueingHints"]),
        ("1.35.0", "patched-1.2", []),
    ],
)
def test_the_scheduler_gets_no_gate_that_is_locked_on_or_that_places_gangs(cluster, tag, passed):
    gates = ("InPlacePodVerticalScaling", "SchedulerQueueingHints", "GenericWorkload", "Unheard")
    settings = [f"scheduler.featureGates.{gate}=true" for gate in gates]
    objects = render(*settings, f"scheduler.image.tag={tag}", version=cluster)
    flags = containers_of(objects["Deployment", "gpuslice-scheduler"])[1]["command"][2:]
    assert flags == [f"--feature-gates={gate}=true" for gate in (*passed, "Unheard")]


@pytest.mark.parametrize(
    ("cluster", "tag", "is_known"),
    [
        ("1.31.4", "", True),
        ("1.36.2-gke.100", "", True),
        ("1.37.0", "", False),
        ("1.36.0", "v1.37.1", False),
    ],
)
def test_the_extender_speaks_only_for_a_scheduler_whose_filters_it_knows(cluster, tag, is_known):
    objects = render(f"scheduler.image.tag={tag}", version=cluster)
    arguments = containers_of(objects["Deployment", "gpuslice-scheduler"])[0]["args"]
    assert ("--dedicated-scheduler" in arguments) == is_known


def test_a_min_runtime_is_passed_on_and_no_agent_may_evict():
    def flags(objects):
        arguments = containers_of(objects["Deployment", "gpuslice-scheduler"])[0]["args"]
        return [it for it in arguments if it.startswith("--min-runtime")]

    def rights(objects):
        rules = objects["ClusterRole", "gpuslice-agent"]["rules"]
        policy = str(objects["ValidatingAdmissionPolicy", "gpuslice-agent-own-node"])
        resources = {resource for rule in rules for resource in rule["resources"]}
        return resources & {"configmaps", "jobs", "pods/eviction"}, "job-tracking" in policy

    default, chosen = render(), render("extender.minRuntime=3600000", "agent.evictOverGrant=true")
    assert (flags(default), flags(chosen)) == ([], ["--min-runtime=3600000"])
    assert rights(default) == rights(chosen) == (set(), False)


def test_the_chart_installs_the_tree_and_passes_the_half_life_on(control_plane):
    objects = render("elasticQuota.installTreeCrd=true", "extender.fairShareHalfLife=1209600")
    arguments = containers_of(objects["Deployment", "gpuslice-scheduler"])[0]["args"]
    assert "--fair-share-half-life=1209600" in arguments
    crd = objects["CustomResourceDefinition", "elasticquotas.scheduling.sigs.k8s.io"]
    stored = control_plane.admin.create(f"{CRDS}?dryRun=All&fieldValidation=Strict", crd)
    assert stored["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    rules = objects["ClusterRole", "gpuslice-scheduler"]["rules"]
    watched = (it for it in rules if "watch" in it["verbs"])
    names = {f"{r}.{g}" for it in watched for r in it["resources"] for g in it["apiGroups"]}
    crds = {name for it in rules for name in it.get("resourceNames", ())}
    assert {it.crd_name for it in QUOTA_KINDS} <= names & crds


def test_only_the_agent_runs_as_root_and_only_on_real_cards_is_it_privileged():
    containers = (c for each in workloads(render()).values() for c in containers_of(each))
    assert [c["name"] for c in containers if "privileged" in c["securityContext"]] == ["agent"]
    for name, workload in workloads(render("agent.simulate=t4:1")).items():
        pod = workload["spec"]["template"]["spec"]
        assert pod["securityContext"].get("runAsNonRoot", False) == (name != "gpuslice-agent")
        for container in containers_of(workload):
            assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
            assert container["resources"]["requests"]
            assert name == "gpuslice-cleanup" or container["readinessProbe"]


@pytest.mark.parametrize("settings", [(), EVERYTHING], ids=["default", "everything"])
def test_every_command_line_parses(settings, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "n")
    commands = typer.main.get_command(app).commands
    lines = [
        c["args"]
        for w in workloads(render(*settings)).values()
        for c in containers_of(w)
        if "args" in c
    ]
    assert len(lines) == 6 + 2 * bool(settings)
    for command, *flags in lines:
        commands[command].make_context(command, flags)


def test_the_api_server_accepts_every_workload(control_plane):
    for workload in workloads(render(*EVERYTHING, namespace="kube-system")).values():
        path = f"/apis/{workload['apiVersion']}/namespaces/kube-system/{workload['kind'].lower()}s"
        assert control_plane.admin.create(f"{path}?dryRun=All&fieldValidation=Strict", workload)


def test_the_image_is_built_from_every_file_that_the_wheel_needs():
    project = tomllib.loads((CHART.parent / "pyproject.toml").read_text())
    needed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert {f"!{path}" for path in needed} <= set(
        (CHART.parent / ".dockerignore").read_text().split()
    )
