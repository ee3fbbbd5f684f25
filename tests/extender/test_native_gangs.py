"""Kubernetes' own PodGroups, with their gate on in the API server and off in our scheduler."""

import pytest

from tests.accounts import install_accounts
from tests.extender.test_gangs import add_nodes, runs
from tests.support import kinds
from tests.support.cluster import install_device_crd
from tests.support.versions import MINOR, new_control_plane

API = f"scheduling.k8s.io/{'v1alpha2' if MINOR == 36 else 'v1beta1'}"

pytestmark = pytest.mark.skipif(MINOR < 36, reason="set TEST_KUBERNETES to 1.36 or later")


@pytest.fixture
def control_plane(tmp_path):
    flags = ["--feature-gates=GenericWorkload=true", f"--runtime-config={API}=true"]
    with new_control_plane(tmp_path / "plane", api_server_flags=flags) as plane:
        install_device_crd(plane.admin)
        install_accounts(plane.admin)
        yield plane


def test_a_pod_group_binds_whole_and_a_basic_one_singly(stack):
    def submit(name, policy, members):
        kinds.apply(stack.admin, API, "PodGroup", name, {"schedulingPolicy": policy})
        spec = {"schedulingGroup": {"podGroupName": name}}
        for index in range(members):
            stack.submit(f"{name}-{index}", gpu=100, spec=spec)

    add_nodes(stack, "a", cards=2)
    stack.start_scheduling()
    submit("gang", {"gang": {"minCount": 3}}, 3)
    assert "gang" in stack.why_waiting("gang-2")
    assert stack.running() == {}

    add_nodes(stack, "b", cards=2)
    runs(stack, gang=3)
    submit("basic", {"basic": {}}, 2)
    runs(stack, gang=3, basic=1)
    assert stack.events("FieldsIgnored") == []
