import asyncio

from gpuslice.kube.api import connect
from gpuslice.kube.lease import Election
from tests.accounts import LEASES, NAMESPACE


async def test_holding_a_lease_changes_only_its_holder_and_times(control_plane):
    theirs = {
        "labels": {"app": "a"},
        "annotations": {"note": "b"},
        "finalizers": ["example.com/keep"],
        "ownerReferences": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "c", "uid": "d"}],
    }
    admin, path, leading = control_plane.admin, f"{LEASES}/owned", asyncio.Event()
    admin.create(LEASES, {"metadata": {"name": "owned", **theirs}})

    async def lead():
        leading.set()
        await asyncio.Future()

    async with connect(control_plane.kubeconfig) as api:
        election = asyncio.create_task(Election(api, NAMESPACE, "owned").run(lead))
        async with asyncio.timeout(30):
            await leading.wait()
        held = admin.get(path)
        election.cancel()
        await asyncio.wait([election])
    released = admin.get(path)
    admin.patch(path, {"metadata": {"finalizers": None}})
    assert held["spec"]["holderIdentity"] != released["spec"]["holderIdentity"] == ""
    assert theirs.items() <= held["metadata"].items()
    assert theirs.items() <= released["metadata"].items()
