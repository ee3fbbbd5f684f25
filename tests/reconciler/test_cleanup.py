"""What an uninstall takes back."""

from gpuslice.domain import names
from gpuslice.kube.objects import Metadata, Node
from gpuslice_reconciler.cleanup import leftovers
from tests.install.chart import render


def test_the_charts_job_removes_a_renamed_token_resource_and_nobody_elses(stack):
    departed = {"example.com/credits": "0", "example.com/fpga": "0"}
    stack.add_gpu_node("n", 16, by_agent=True, totals=departed)
    job = render("tokens.resource=example.com/credits")["Job", "gpuslice-cleanup"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert stack.start(*container["args"], "--quiet-seconds=0").wait(60) == 0
    assert departed.keys() & stack.node("n")["status"]["capacity"].keys() == {"example.com/fpga"}


def test_kept_room_goes_from_a_node_that_had_no_agent_too():
    node = Node(metadata=Metadata(annotations={names.KEPT_ROOM: "{}", "theirs": "stays"}))
    _, metadata = leftovers(node, "kuscale.com/token", had_agent=False)
    assert metadata["annotations"] == {names.KEPT_ROOM: None}
