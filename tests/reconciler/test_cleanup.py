"""What an uninstall takes back."""

from tests.install.chart import render


def test_the_charts_job_removes_a_renamed_token_resource_and_nobody_elses(stack):
    departed = {"example.com/credits": "0", "example.com/fpga": "0"}
    stack.add_gpu_node("n", 16, by_agent=True, totals=departed)
    job = render("tokens.resource=example.com/credits")["Job", "gpuslice-cleanup"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert stack.start(*container["args"], "--quiet-seconds=0").wait(60) == 0
    assert departed.keys() & stack.node("n")["status"]["capacity"].keys() == {"example.com/fpga"}
