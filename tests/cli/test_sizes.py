from hypothesis import given
from hypothesis import strategies as st

from gpuslice.domain.inventory import Gpu, Share
from gpuslice.domain.request import GpuRequest
from gpuslice.reports.status.sizes import PodSizes

FEW = st.integers(0, 3)
REQUESTS = st.builds(GpuRequest, core=FEW, memory_ratio=st.integers(1, 100)) | st.builds(
    GpuRequest, core=FEW, memory_bytes=st.integers(1, 30)
)


@given(
    st.sets(st.tuples(REQUESTS, FEW, FEW)), st.integers(1, 30), st.integers(1, 30), FEW, FEW, FEW
)
def test_the_smallest_pods_answer_for_all(sizes, card_bytes, free_bytes, core, cpu, ram):
    gpu, free = Gpu(uuid="a", minor=0, memory_bytes=card_bytes), Share(core, free_bytes, 1)
    fitting = [r for r, c, m in sizes if c <= cpu and m <= ram and r.share_of(gpu).within(free)]
    assert PodSizes(sizes).all_exceed(gpu, free, cpu, ram) == bool(sizes and not fitting)
