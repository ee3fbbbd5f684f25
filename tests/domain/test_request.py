import pytest

from gpuslice.domain.inventory import Gpu
from gpuslice.domain.quantity import GI, MI
from gpuslice.domain.request import RequestError, normal_form, parse_request
from tests.stack import limits

CARD = Gpu(uuid="GPU-0", minor=0, memory_bytes=16 * GI)


@pytest.mark.parametrize(
    ("resources", "count", "core", "memory"),
    [
        (limits(nvidia=2), 2, 100, 16 * GI),
        (limits(gpu=50), 1, 50, 8 * GI),
        (limits(gpu=200), 2, 100, 16 * GI),
        (limits(gpu=60, shared=2), 2, 30, 16 * GI * 30 // 100),
        (limits(ratio=25), 1, 0, 4 * GI),
        (limits(ratio=33), 1, 0, 5669356830),
        (limits(ratio=300), 3, 0, 16 * GI),
        (limits(memory="100Mi"), 1, 0, 100 * MI),
        (limits(memory="16G"), 1, 0, 16 * 10**9),
        (limits(core=30, memory="4Gi"), 1, 30, 4 * GI),
        (limits(core=100, ratio=200), 2, 50, 16 * GI),
        (limits(core=200, memory="16Gi"), 2, 100, 8 * GI),
        (limits(shared=2, core=100, ratio=150), 2, 50, 12 * GI),
        (limits(shared=3, memory="10Gi"), 3, 0, 3579139413),
        (limits(shared=4, memory="160Gi"), 4, 0, 40 * GI),
        (limits(core=0, ratio=25, nvidia=0), 1, 0, 4 * GI),
        ({"kubernetes.io/gpu": "50"}, 1, 50, 8 * GI),
        ({"kubernetes.io/gpu-core": "10", "kubernetes.io/gpu-memory": "1Gi"}, 1, 10, GI),
        ({"kubernetes.io/gpu-memory-ratio": "50", **limits(ratio=50)}, 1, 0, 8 * GI),
    ],
)
def test_koordinators_forms(resources, count, core, memory):
    request = parse_request(resources, convert_nvidia_gpu=True)
    share = request.share_of(CARD)
    assert (request.count, share.core, share.memory_bytes) == (count, core, memory)
    assert parse_request(normal_form(request)) == request


@pytest.mark.parametrize(
    ("resources", "advice"),
    [
        (limits(memory=16384), "16384 is bytes; did you mean 16384Mi?"),
        (limits(memory=16), "did you mean 16Gi?"),
        (limits(memory="500m"), "did you mean 500Mi?"),
        (limits(memory="1288490188800m"), "did you mean 1229Mi?"),
        (limits(memory="1Ei"), "more than any card has"),
        (limits(memory="2Mi", shared=4), "under 1Mi for each card"),
        (limits(memory="1e999999"), "exponent"),
        (limits(gpu="0.3"), "did you mean 30"),
        (limits(nvidia="500m"), "did you mean koordinator.sh/gpu: 50"),
        (limits(gpu=-1), "negative"),
        (limits(gpu=150), "write at most 100"),
        (limits(ratio=101), "write at most 100"),
        (limits(gpu=10**12), "at most 64"),
        (limits(core=50), "without memory"),
        (limits(shared=2), "without memory"),
        (limits(core=50, ratio=300), "did you mean 51?"),
        (limits(core=200, ratio=50), "more than 100% of one card"),
        (limits(ratio=50, memory="8Gi"), "cannot be combined"),
        (limits(shared=3, ratio=100), "does not divide among 3"),
        (limits(shared=2, ratio=400), "each of 2 cards"),
        (limits(shared=2, ratio=201), "each of 2 cards"),
        (limits(nvidia=1, ratio=50), "cannot be combined"),
        (limits(gpu=100, core=30), "cannot be combined"),
        ({"kubernetes.io/gpu": "50", **limits(gpu=30)}, "disagree"),
    ],
)
def test_impossible_requests_name_the_fix(resources, advice):
    with pytest.raises(RequestError) as refusal:
        parse_request(resources, convert_nvidia_gpu=True)
    assert advice in str(refusal.value)


@pytest.mark.parametrize("resources", [{}, {"cpu": "1"}, limits(gpu=0), limits(nvidia=2)])
def test_these_are_not_ours(resources):
    assert parse_request(resources) is None
