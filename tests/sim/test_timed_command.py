"""`gpuslice simulate --timed`: its files, flags and output."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from gpuslice.cli import app
from gpuslice.domain.errors import UserError
from gpuslice.sim.workload.csv_pods import read_timed_pods
from gpuslice.sim.workload.csv_trace import read_pods
from gpuslice.sim.workload.quota_file import read_quotas
from gpuslice.sim.workload.synthetic_jobs import synthetic_workload

HEADER = "num_gpu,cpu_milli,memory_mib,creation_time,deletion_time,priority,gang,team,movable\n"
PODS = HEADER + "1,0,0,0,3600,-5,,Red,TRUE\n2,0,0,600,900,,train,,\n1,0,0,60,90,7,,red,no\n"
QUOTA = """\
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: ElasticQuota
metadata: {name: gpus, namespace: red}
spec:
  max: {koordinator.sh/gpu: 100}
"""
TREE = """\
apiVersion: scheduling.sigs.k8s.io/v1alpha1
kind: ElasticQuota
metadata: {name: lab, labels: {quota.scheduling.koordinator.sh/is-parent: "true"}}
spec: {max: {nvidia.com/gpu: 3, cpu: 8}}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: red}
spec: {parentQueue: lab, priority: 7, resources: {gpu: {quota: 1, limit: -1}}}
"""


@pytest.fixture
def saved(tmp_path):
    def save(content, name="pods.csv"):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return save


@pytest.fixture
def files(saved):
    nodes = saved("gpu,cpu_milli,memory_mib\n2,1000,1000\n", "nodes.csv")
    return f"--nodes={nodes}", f"--pods={saved(PODS)}"


def run(*flags):
    return CliRunner().invoke(app, ["simulate", *flags], catch_exceptions=False).stdout


def test_the_optional_columns(saved):
    pods = read_timed_pods(saved(PODS), [])
    assert [
        (it.created, it.run_time, it.priority, it.gang, it.team, it.movable) for it in pods
    ] == [
        (0, 3600, -5, "", "red", True),
        (600, 300, 0, "train", "default", None),
        (60, 30, 7, "", "red", False),
    ]


def test_times_may_be_dates(saved):
    times = "2025-03-01T09:00:00Z,2025-03-01 11:30+01:00", "2025-03-01 09:01,2025-03-02"
    first, second = read_timed_pods(saved(HEADER + "".join(f"1,0,0,{it}\n" for it in times)), [])
    assert (first.run_time, second.created - first.created, second.run_time) == (5400, 60, 53940)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("deletion_time", "end", "row 1, column deletion_time: the header lacks"),
        ("3600", "", "row 2, column deletion_time: the cell is empty; if the pod still runs"),
        ("900", "599", "row 3, column deletion_time: it is before"),
        ("900", "1740000000000", "row 3, column deletion_time: 1740000000000 is not between"),
        ("900", "01/02/2025 10:00", "row 3, column deletion_time: cannot read .* all times in sec"),
        ("0,3600", "2025-03-01,20250302", "row 2, column deletion_time: cannot read"),
        ("-5", "high", "row 2, column priority: 'high' is not a whole number"),
        ("Red", "red.", "row 2, column team: 'red.' is not a namespace"),
        ("TRUE", "maybe", "row 2, column movable: 'maybe' is neither"),
    ],
)
def test_a_bad_cell_is_named_and_matters_only_to_a_timed_run(saved, old, new, message):
    path = saved(PODS.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_timed_pods(path, [])
    assert [pod.gpus for pod in read_pods(path)] == [1, 2, 1]


def test_quotas_may_come_in_a_list_and_among_other_objects(saved):
    items = [{"kind": "Namespace", "metadata": {"name": "red"}}, yaml.safe_load(QUOTA)]
    notes = []
    listed = read_quotas(saved(json.dumps({"kind": "List", "items": items})), {"red"}, notes.append)
    assert [it.partition(": ")[2] for it in notes] == ["skipped what is not a quota: namespace red"]
    assert listed == read_quotas(saved(f"---\n{QUOTA}---\n"), {"red"})
    assert [quota.name for quota in listed] == ["red"]


def test_a_pods_team_names_a_leaf_and_all_that_has_no_effect_is_told(saved):
    volcano = "{apiVersion: scheduling.volcano.sh/v1beta1, kind: Queue, metadata: {name: blue}}"
    of_cpus, notes = QUOTA.replace("koordinator.sh/gpu", "cpu").replace("red", "blue"), []
    path = saved("---\n".join([TREE, of_cpus, volcano]))
    quotas = read_quotas(path, {"red", "blue", "lab"}, notes.append)
    assert [(it.name, it.parent, it.namespaces) for it in quotas] == [
        ("lab", "", ()),
        ("red", "lab", ("red",)),
    ]
    assert [it.removeprefix(str(path)) for it in notes] == [
        ": skipped what is not a quota: queue blue",
        ": skipped what limits no GPU: ElasticQuota blue/gpus",
        ": gpuslice does not honour cpu and spec.priority",
        " has no quota for the pods of blue and lab",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (QUOTA.replace("100", "lots"), "ElasticQuota red/gpus: .*lots"),
        (f"{QUOTA}---\n{QUOTA.replace('gpus', 'more')}", "namespace red is already under"),
        (QUOTA.replace("red", "green"), "no quota for any pod: .* those are blue and red"),
        (QUOTA.replace("koordinator.sh/gpu", "cpu"), "has no ElasticQuota with a min or max"),
        (QUOTA.replace("red", "[]"), "namespace"),
        ("a: [", "line"),
        (QUOTA.replace("ElasticQuota", "ELASTICQUOTA"), "not a kind; write ElasticQuota"),
        (QUOTA.replace("ElasticQuota", "ElasticQuotas"), "not a kind; write ElasticQuota"),
        (QUOTA.replace("kind", "Kind"), "has no kind"),
        (QUOTA.replace("spec", "Spec"), "has no field 'Spec'"),
        (QUOTA.replace("x-k8s", "k8s"), "apiVersion is .* or scheduling.sigs.k8s.io/v1alpha1"),
        (TREE.replace("v2", "v1"), "write scheduling.run.ai/v2"),
        (TREE.replace("Queue: lab", "Queue: lob"), "Queue red: its parent 'lob' does not exist"),
    ],
)
def test_a_bad_quota_is_named(saved, content, message):
    with pytest.raises(UserError, match=rf"quotas\.yaml.*{message}"):
        read_quotas(saved(content, "quotas.yaml"), {"red", "blue"})


def test_text_json_and_yaml_tell_the_same(files, saved):
    flags = "--timed", *files, f"--quotas={saved(QUOTA, 'quotas.yaml')}", "--move-cost=360"
    data = json.loads(run(*flags, "-ojson"))
    assert data == yaml.safe_load(run(*flags, "-oyaml"))
    # The urgent pod finds its team at its max, and evicts within the team. The pod with no quota
    # is in another team, so its priority evicts nobody.
    assert (data["evictions"]["preempted"], data["pods"]) == (1, 3)
    lines = [" ".join(line.split()) for line in run(*flags).splitlines()]
    assert f"GPU allocated {data['gpu_allocation_percent']:.2f}%" in lines
    assert {"preempted 1", "1 GPU 2 1 s 30 s 30 s 0 0"} <= {*lines}
    assert [line.split()[1] for line in lines if line.startswith("By ")] == ["priority", "team"]


def test_policies_are_compared_in_a_table_and_a_plot(files, tmp_path):
    text = run("--timed", *files, "--policy=fgd,spread", f"--plot={tmp_path / 'plot.svg'}")
    assert ["fgd", "spread"] in [line.split() for line in text.splitlines()]
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(word in drawn for word in ("fgd", "spread", "2 GPUs", "Moves", "Lost work"))


def test_the_built_in_workload_comes_near_the_size_of_its_cluster():
    workload = synthetic_workload()
    work = sum(pod.request.volume * pod.run_time for pod in workload.pods)
    assert work / workload.pods[-1].created / workload.trace.gpus == pytest.approx(95, abs=3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hold=1", "--hold needs --timed"),
        ("--reserve-after=900", "--reserve-after needs --timed"),
        ("--timed --passes=2", "--passes needs --hold"),
        ("--context=prod", "--context needs --from-cluster"),
        ("--timed --load=1.0", "--load does not go with --timed: use --hold"),
        ("--timed --departures", "--departures does not go with --timed"),
        ("--timed --hold=1 --scale=2", "--scale does not go with --hold"),
        ("--timed --move-cost=5 --start-over", "--move-cost does not go with --start-over"),
        ("--from-cluster --nodes=nodes.csv", "--nodes does not go with --from-cluster"),
        ("--timed --hold=100", "--hold must be .* 1.0 means 100%"),
        ("--timed --scale=nan", "--scale must be"),
        ("--timed --pods=pods.csv", "give both"),
        ("--timed --quotas=absent.yaml", "cannot read absent.yaml"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        run(*flags.split())
