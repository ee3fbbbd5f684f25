"""Our reading of disruption budgets, against the real Eviction API."""

from gpuslice.kube.fit.budgets import Budget, budget_of
from gpuslice.kube.objects import Pod
from gpuslice.sim.cluster import AdminError
from tests.build import decode
from tests.stack import pod_manifest
from tests.support.cluster import PODS

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
STARTED = {"startTime": "2026-01-01T00:00:00Z"}
POD_STATUSES = {
    "ready": STARTED | {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    "unready": STARTED | {"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}]},
    "pulling": STARTED | {"phase": "Pending"},
}
CURRENT = {"observedGeneration": 1}
BUDGET_STATUSES = [
    CURRENT | {"disruptionsAllowed": 1, "currentHealthy": 3, "desiredHealthy": 2},
    CURRENT | {"disruptionsAllowed": 0, "currentHealthy": 2, "desiredHealthy": 2},
    CURRENT | {"disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 2},
    CURRENT | {"disruptionsAllowed": 0, "currentHealthy": 0, "desiredHealthy": 0},
    {"observedGeneration": 0, "disruptionsAllowed": 1, "currentHealthy": 3, "desiredHealthy": 2},
]
# With this many evictions that the disruption controller has yet to confirm.
BACKLOGS = [
    BUDGET_STATUSES[0] | {"disruptedPods": dict.fromkeys(map(str, range(n)), STARTED["startTime"])}
    for n in (2000, 2001)
]
WEB = {"selector": {"matchLabels": {"app": "web"}}}
BUDGET_SPECS = [
    [WEB],
    [WEB | {"unhealthyPodEvictionPolicy": "IfHealthyBudget"}],
    [WEB | {"unhealthyPodEvictionPolicy": "AlwaysAllow"}],
    [WEB | {"unhealthyPodEvictionPolicy": "AlwaysAllow"}] * 2,
    [{"selector": {}}],
    [{}],
]


def we_would_evict(pod, budgets):
    budgets = [decode(budget, Budget) for budget in budgets]
    key = budget_of(decode(pod, Pod), budgets)
    return key is None or any(it.metadata.key == key and it.allowance > 0 for it in budgets)


def api_would_evict(admin, name):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    try:
        admin.create(f"{PODS}/{name}/eviction?dryRun=All", eviction)
    except AdminError as error:
        assert "budget" in error.message.lower()
        return False
    return True


def test_we_would_evict_the_pods_that_the_api_would(control_plane):
    admin, pods = control_plane.admin, {}
    for name, status in POD_STATUSES.items():
        admin.create(PODS, pod_manifest(name, spec={"nodeName": "n"}, labels={"app": "web"}))
        pods[name] = admin.patch(f"{PODS}/{name}/status", {"status": status})
    for specs in BUDGET_SPECS:
        admin.delete(BUDGETS)
        paths = [f"{BUDGETS}/b{number}" for number in range(len(specs))]
        for number, spec in enumerate(specs):
            admin.create(BUDGETS, {"metadata": {"name": f"b{number}"}, "spec": spec})
        for status in BUDGET_STATUSES + BACKLOGS * (specs == [WEB]):
            budgets = [admin.patch(f"{path}/status", {"status": status}) for path in paths]
            ours = {name: we_would_evict(pod, budgets) for name, pod in pods.items()}
            assert ours == {name: api_would_evict(admin, name) for name in pods}, (specs, status)
