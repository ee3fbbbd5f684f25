"""What is left of a report for a reader of some namespaces."""

import pytest

from gpuslice.domain.cause import Cause, sentence_of
from gpuslice.domain.reasons import Reason
from gpuslice.reports.own.sight import Sight

BLUE = Sight(frozenset({"blue"}), frozenset({"blue", "red", "0"}))


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("once red/a.b ends.", "once a pod of another namespace ends."),
        ("blue/a, red/b (terminating) and red/c end", "blue/a, 2 pods of other namespaces end"),
        ("kept for the waiting pod red/a", "kept for a waiting pod of another namespace"),
        ("container c of pod red/a uses", "a container of a pod of another namespace uses"),
        ("off n: pod red/a: its\nannotation", "off n: a pod of another namespace"),
        ("0/3 nodes, nvidia.com/red/x, the taint pool/gpu", None),
        ("ElasticQuota red/gpus has a fault", None),
    ],
)
def test_a_sentence_counts_the_pods_that_it_may_not_name(written, seen):
    assert BLUE.text(written) == (seen or written)


@pytest.mark.parametrize("reason", list(Reason))
def test_a_cause_names_only_the_reader_s_own_pods_and_gangs(reason):
    theirs = Cause(reason=reason, for_pod="red/secret", for_gang="red/secret", for_team="red")
    assert "secret" not in sentence_of(theirs.as_seen_from({"blue"}))
    assert theirs.as_seen_from({"blue", "red"}) == theirs
    joined = Cause(reason=reason, for_pod="blue/own", for_gang="blue/own and red/secret")
    assert joined.as_seen_from({"blue"}) == Cause(reason=reason, for_pod="blue/own")
