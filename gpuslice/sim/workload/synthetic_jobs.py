"""The built-in workload, with made-up times."""

import random
from math import log
from statistics import fmean

from gpuslice.sim.workload.jobs import TimedPod, Workload
from gpuslice.sim.workload.synthetic import synthetic_trace

_PODS = 6_000
_MEDIAN_RUN_SECONDS = 3_600
# The load that these arrivals would come to, if they went on and nobody waited.
_LOAD = 0.95


def synthetic_workload() -> Workload:
    trace, rng = synthetic_trace(), random.Random(0)
    requests = rng.choices(trace.pods, k=_PODS)
    run_times = [round(rng.lognormvariate(log(_MEDIAN_RUN_SECONDS), 0.8)) for _ in requests]
    work = fmean(pod.volume * seconds for pod, seconds in zip(requests, run_times, strict=True))
    now, pods = 0.0, []
    for request, run_time in zip(requests, run_times, strict=True):
        pods.append(TimedPod(request=request, created=round(now), run_time=run_time))
        now += rng.expovariate(_LOAD * 100 * trace.gpus / work)
    return Workload(trace.nodes, pods)
