"""What real operators wrote, cut down to what scheduling reads, and played to the core again.

docs/tested.md names the versions. At each pause, a file counts the bound pods of each job.
The workloads' deletions were not recorded. Each is written in where its pods begin to go for good.
"""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from gpuslice.domain.gang import SCHEDULER_PLUGINS
from gpuslice.kube.gang_owners import OWNERS
from tests.scheduling.operators import Stage

RECORDINGS = sorted(Path(__file__).with_name("recorded").glob("*.jsonl"))
KINDS = {kind.split()[-1]: kind for kind in OWNERS if "volcano" not in kind.lower()}
KINDS["PodGroup"] = SCHEDULER_PLUGINS


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda it: it.stem)
def test_the_same_pods_run_and_none_is_evicted(path):
    first, *events = map(json.loads, path.read_text().splitlines())
    play, jobs, checked = Stage(first["cards"]), {}, 0
    for last, event in pairwise([first, *events]):
        # The stage takes a quarter of a second for a step that took the cluster milliseconds.
        gap = event["at"] - last["at"]
        play.run(gap and max(gap, 2))
        match event:
            case {"owner": {"kind": kind, "metadata": metadata, "spec": spec}}:
                play.put(KINDS[kind], metadata["name"], spec, uid=metadata["uid"])
            case {"deleted": [kind, name]}:
                play.delete(KINDS[kind], name)
            case {"pod": pod}:
                jobs[pod["metadata"]["uid"]] = pod["metadata"]["name"].partition("-")[0]
                play.add(pod)
            case {"succeeded": uid}:
                play.succeed(uid)
            case {"gone": uid}:
                play.end(uid)
            case {"running": running}:
                assert Counter(jobs[uid] for uid in play.nodes) == running, event["at"]
                checked += 1
    assert (checked > 1, play.evicted) == (True, [])
