"""The extender learns from the pods it is asked about, and again after a restart."""

from gpuslice.domain import names
from tests.stack import Stack, cards


def test_a_model_that_pods_select_is_kept_for_them_across_a_restart(stack: Stack) -> None:
    for model, count in (("V100", 8), ("T4", 7)):
        name, labels = model.lower(), {names.MODEL_LABEL: model}
        stack.add_gpu_node(name, gpus=cards(name, *[16] * count, model=model), labels=labels)
    extender = stack.start_scheduling()
    for number in range(4):
        stack.run(f"choosy-{number}", gpu=100, spec={"nodeSelector": {names.MODEL_LABEL: "V100"}})

    # With nothing learned, both would go to the fuller node.
    assert stack.run("before", gpu=100)["spec"]["nodeName"] == "t4"
    extender.stop()
    stack.start_extender()
    assert stack.run("after", gpu=100)["spec"]["nodeName"] == "t4"
