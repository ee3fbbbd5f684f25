import json

from msgspec.structs import replace

from gpuslice.domain import names
from tests.stack import cards
from tests.support import kinds
from tests.support.cluster import NODES


def test_simulate_takes_the_live_nodes_pods_and_quotas(cluster, gpuslice, tmp_path):
    def simulate(*flags):
        result = gpuslice("simulate", "--from-cluster", *flags, "-ojson")
        return json.loads(result.out) if result.code == 0 else result.err

    assert "no card in service" in simulate()
    good, bad = cards("b", 80, 80, model="H100")
    cluster.add_gpu_node("a", gpus=cards("a", 16, model="T4"), labels={"pool": "small"})
    cluster.add_gpu_node("b", gpus=[good, replace(bad, healthy=False)])
    cluster.add_gpu_node("cordoned", 80)
    cluster.admin.patch(f"{NODES}/cordoned", {"spec": {"unschedulable": True}})
    assert "give some with --pods" in simulate()

    (pods := tmp_path / "pods.csv").write_text("num_gpu,cpu_milli,memory_mib,gpu_spec\n1,1,1,h100")
    assert simulate("--pods", pods)["gpu_allocation_percent"] == 50

    cluster.place("web", "a", 0, core=50, memory_gi=8, spec={"nodeSelector": {"pool": "small"}})
    cluster.place("model", "b", 0, core=100, memory_gi=40)
    cluster.submit("nowhere", gpu=10, spec={"nodeSelector": {"pool": "none"}})
    timed = simulate("--timed")
    assert (timed["nodes"], timed["gpus"], timed["pods"], timed["never_fit"]) == (2, 2, 3, 1)
    assert {it["group"] for it in timed["waits_by_size"]} == {"1-25%", "26-50%", "1 GPU"}

    # Two of web fill the small card, and one model leaves no compute on the other.
    untimed = simulate("--load=5", "--policy=all")
    assert {it["policy"]: it["gpu_allocation_percent"] for it in untimed} == dict.fromkeys(
        ("tight", "binpack", "spread"), 87.5
    )
    assert "fgd knows only pods that ask for a percentage" in simulate("--policy=fgd")

    kinds.install(cluster.admin, kinds.ELASTIC, "ElasticQuota")
    kinds.set_quota(cluster.admin, "default", 0, 50)
    kinds.install(cluster.admin, kinds.TREE, "ElasticQuota")
    kinds.set_in_tree(cluster.admin, "named", 0, 0, annotations={names.OPEN_TO: "default"})
    cluster.submit("labelled", gpu=10, labels={names.TEAM_LABELS[0]: "named"})
    assert simulate("--timed")["never_fit"] == 3
