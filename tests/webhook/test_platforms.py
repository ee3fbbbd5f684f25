"""What a GPU pod is given so that it can run on a real node."""

import json

from gpuslice.domain import names
from gpuslice.domain.attachment import Attachment
from tests.stack import cards
from tests.support.cluster import RUNTIME_CLASSES
from tests.support.wait import eventually
from tests.webhook.test_admission import admit, refusal

TOLERATION = {"key": names.NVIDIA_GPU, "operator": "Exists", "effect": "NoSchedule"}
NEEDS = Attachment(needed_handler="nvidia", handlers=("nvidia", "runc"))


def test_gpu_pods_alone_tolerate_the_gpu_taint_and_only_once(stack):
    stack.start_webhook()

    def added(*tolerations, **amounts):
        pod = admit(stack, spec={"tolerations": list(tolerations)}, **amounts)
        return [
            it for it in pod["spec"].get("tolerations", ()) if it.get("key") == names.NVIDIA_GPU
        ]

    assert added(gpu=30) == added(nvidia=1) == added(TOLERATION, gpu=30) == [TOLERATION]
    assert (
        added(**{"nvidia.com/mig-1g.10gb": 1})
        == added(**{"nvidia.com/gpu-10gb": 1})
        == [TOLERATION]
    )
    assert added({"key": "other", "operator": "Exists"}, gpu=30) == [TOLERATION]
    assert added({"operator": "Exists"}, gpu=30) == added(cpu=1) == []


def test_no_annotation_picks_a_cdi_device(stack):
    stack.start_webhook()
    for key in ("cdi.k8s.io/mine", "nvidia.cdi.k8s.io/container.main"):
        annotations = {key: "gpuslice.io/gpu=GPU-0"}
        assert "picks GPUs by hand" in refusal(stack, gpu=30, annotations=annotations)


def test_the_runtime_class_is_set_where_it_is_needed_and_can_be_had(stack):
    stack.start_webhook()
    stack.start_scheduling()

    def runtime_class(**spec):
        return admit(stack, spec=spec, gpu=30)["spec"].get("runtimeClassName")

    def hand_over_findings():
        (doctor := stack.start("doctor", "--output=json")).wait(60)
        return str(next(it for it in json.loads(doctor.output()) if it["name"] == "handover"))

    def add_class(name, handler):
        stack.admin.create(RUNTIME_CLASSES, {"metadata": {"name": name}, "handler": handler})

    stack.add_gpu_node("k3s", 16)
    stack.publish("k3s", cards("k3s", 16), attachment=NEEDS)
    stack.submit("early", gpu=30)
    assert "names NVIDIA's RuntimeClass" in stack.why_waiting("early")
    assert "no RuntimeClass has it" in hand_over_findings()

    stack.submit("plain", spec={"nodeName": "k3s", "schedulerName": "other"}, nvidia=1)
    assert "default/plain has no card" in hand_over_findings()

    add_class("gpuslice-nvidia", "nvidia")
    add_class("kata", "kata")
    eventually(lambda: runtime_class() == "gpuslice-nvidia")
    add_class("nvidia", "nvidia")
    eventually(lambda: runtime_class() == "nvidia")
    assert runtime_class(runtimeClassName="kata") == "kata"
    assert "runtimeClassName" not in admit(stack, cpu=1)["spec"]
    assert stack.run("late", gpu=30)["spec"]["nodeName"] == "k3s"

    # There the class would keep a pod from starting.
    stack.add_gpu_node("nri", 16)
    stack.publish("nri", cards("nri", 16), attachment=Attachment(handlers=("runc",)))
    eventually(lambda: runtime_class() is None)
    assert "other GPU nodes lack its handler" in hand_over_findings()
