"""HAMi's and vgpu-manager's words, and tokens, through the real API server."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.quantity import MI
from gpuslice.domain.request import GpuRequest, RequestError
from gpuslice.sim.cluster import AdminError
from gpuslice_extender.webhook.spellings import foreign_request
from tests.stack import limits, pod_manifest
from tests.support.cluster import NAMESPACES, PODS

TOKENS = "kuscale.com/token"


def nvidia(text: str) -> dict[str, str]:
    return dict(f"nvidia.com/{pair}".split("=") for pair in text.split())


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("gpu=1", None),
        ("gpumem=3k", GpuRequest(memory_bytes=3000 * MI)),
        ("gpu=2 gpumem-percentage=40 gpucores=0", GpuRequest(count=2, memory_ratio=40)),
        ("gpu=1 gpucores=30", GpuRequest(core=30, memory_ratio=100)),
        ("gpumem=100 gpumem-percentage=10", GpuRequest(memory_bytes=100 * MI)),
        ("gpumem=100 gpucores=100", GpuRequest(core=100, memory_bytes=100 * MI, exclusive=True)),
        ("gpumem-percentage=100", GpuRequest(core=100, memory_ratio=100, exclusive=True)),
        ("gpu=1 gpucores=0", GpuRequest(memory_ratio=100)),
        ("vgpu-number=2", GpuRequest(count=2, core=100, memory_ratio=100)),
        ("vgpu-cores=20 vgpu-memory=1024", GpuRequest(core=20, memory_bytes=1024 * MI)),
    ],
)
def test_their_amounts_are_mebibytes_of_each_card(text, wanted):
    assert foreign_request(nvidia(text)) == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpumem=8Gi", "did you mean 8192"),
        ("gpumem=500m", "not a whole number of MiB"),
        ("gpucores=150", "percent of each card up to 100"),
        ("gpu=1 vgpu-memory=100", "cannot be combined"),
        ("gpu=0 gpumem=100", "gpu: 0 asks for nothing"),
        ("vgpu-core=1 vgpu-cores=2", "disagree"),
    ],
)
def test_their_mistakes_are_explained(text, message):
    with pytest.raises(RequestError, match=message):
        foreign_request(nvidia(text))


def test_the_webhook_rewrites_their_pods_and_checks_tokens_and_quota(stack):
    def admit(amounts, **details):
        manifest = pod_manifest("p", spec={"schedulerName": None}, **details, **amounts)
        return stack.admin.create(f"{PODS}?dryRun=All", manifest)

    stack.start_webhook()
    theirs = nvidia("use-gputype=A100 node-scheduler-policy=none") | {
        "hami.io/gpu-scheduler-policy": "spread",
        "nvidia.com/exclude-gpu-type": "T4",
        names.EXCLUDE_MODELS: "L4",
    }
    for text in ("gpu=2 gpumem=3072 gpucores=30", "vgpu-number=2 vgpu-memory=3072 vgpu-core=30"):
        pod = admit(nvidia(text), annotations=theirs)
        resources = pod["spec"]["containers"][0]["resources"]
        assert (
            resources["limits"] == resources["requests"] == limits(shared=2, core=60, memory="6Gi")
        )
        assert pod["spec"]["schedulerName"] == names.SCHEDULER_NAME
        ours = {names.INCLUDE_MODELS: "A100", names.CARD_POLICY: "spread"}
        assert pod["metadata"]["annotations"] == theirs | ours
    assert admit({"cpu": 1}, annotations=theirs)["metadata"]["annotations"] == theirs

    assert admit({"gpu": 30, TOKENS: 100}) and admit({TOKENS: 10})
    for amounts, least in (({"gpu": 30, TOKENS: 99}, 100), ({TOKENS: 9}, 10)):
        with pytest.raises(AdminError, match=f"write at least {least}"):
            admit(amounts)

    quota = {"metadata": {"name": "q"}, "spec": {"hard": {"requests.nvidia.com/gpumem": "4000"}}}
    stack.admin.create(f"{NAMESPACES}/default/resourcequotas", quota)
    with pytest.raises(AdminError, match="cannot count GPU slices"):
        admit(nvidia("gpumem=8000"))
