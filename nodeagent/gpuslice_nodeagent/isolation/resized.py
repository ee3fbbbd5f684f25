"""How resized pods differ from their specs, which Kubernetes goes on counting. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpuslice.domain.inventory import Gpu, QuotaScope, Resized
from gpuslice.domain.resize import amounts_of
from gpuslice.kube.pods import first_allocation_of, resize_on
from gpuslice.kube.resource_quotas import scope_of
from gpuslice_nodeagent.metering.reading import Reading


def resized_in(reading: Reading, gpus: Iterable[Gpu]) -> Resized:
    sizes, back = {it.uuid: it.memory_bytes for it in gpus}, Counter[str]()
    grown = defaultdict[QuotaScope, Counter[str]](Counter)
    for pod in {uid: it.pod for (uid, _), it in reading.containers.items()}.values():
        if resize := resize_on(pod):
            first = amounts_of(first_allocation_of(pod).grants, sizes)
            held = amounts_of(resize.grants, sizes)
            back += first - held
            grown[scope_of(pod)] += held - first
    return Resized(dict(back), tuple((it, dict(grown[it])) for it in sorted(grown) if grown[it]))
