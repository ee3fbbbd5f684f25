"""`doctor` on idle timeouts that no webhook has seen."""

from gpuslice.domain import names
from gpuslice.kube.api import connect
from gpuslice.reports.doctor.idle_checks import check_idle_timeouts
from gpuslice.reports.snapshot import read_snapshot
from tests.support.cluster import NAMESPACES


async def test_doctor_names_a_timeout_that_has_no_effect(stack):
    async def problems():
        async with connect(stack.plane.kubeconfig) as api:
            checks = await check_idle_timeouts(api, await read_snapshot(api))
        return [[it.problem for it in check.findings] for check in checks]

    assert await problems() == []
    stack.submit("good", gpu=10, annotations={names.IDLE_TIMEOUT: "2h"})
    assert await problems() == [[]]
    stack.submit("labelled", gpu=10, labels={names.IDLE_TIMEOUT: "2h"})
    lab = {"metadata": {"name": "lab", "annotations": {names.IDLE_TIMEOUT: "120"}}}
    stack.admin.create(NAMESPACES, lab)
    ((namespace, pod),) = await problems()
    assert namespace.startswith("Namespace lab: ") and "'120' has no unit" in namespace
    assert pod.startswith("Pod default/labelled: ") and "is a label" in pod
