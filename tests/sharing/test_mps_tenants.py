"""The warning about MPS clients of several namespaces."""

import asyncio
import base64
import json

from gpuslice.kube.api import connect
from gpuslice.reports.doctor.node_checks import check_audits
from gpuslice.reports.snapshot import read_snapshot
from gpuslice_nodeagent.mps.commands import PIPE_ENV
from gpuslice_nodeagent.mps.files import mps_root
from gpuslice_nodeagent.rpc import deviceplugin_pb2 as pb
from gpuslice_nodeagent.settings.agent import AgentSettings
from tests.agent.harness import ScriptedKubelet, running_agent
from tests.support.cluster import DEVICES, NAMESPACES
from tests.support.wait import eventually_async as until


async def test_doctor_and_the_pods_are_told_while_namespaces_mix(stack, socket_dir):
    stack.add_node("n")
    settings = AgentSettings(node_name="n", simulate="t4:1", kubelet_dir=socket_dir)
    mps_root(settings.state_path).mkdir(parents=True)
    kubelet, entries = ScriptedKubelet(socket_dir), []
    await kubelet.start()
    for namespace, variable in (("red", PIPE_ENV), ("blue", PIPE_ENV), ("plain", "OTHER")):
        stack.add_namespace(namespace)
        pod = stack.submit_to(namespace, "p", spec={"nodeName": "n"})
        reply = pb.ContainerAllocateResponse(envs={variable: "x"}).SerializeToString()
        entry = {"PodUID": pod["metadata"]["uid"], "ContainerName": "main", "ResourceName": "r"}
        entries.append(entry | {"AllocResp": base64.b64encode(reply).decode()})
    kubelet.paths.checkpoint.write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))

    def is_warned():
        return "/dev/shm" in json.dumps(stack.admin.get(f"{DEVICES}/n"))

    async with running_agent(stack.plane, settings), connect(stack.plane.kubeconfig) as api:
        await until(is_warned)
        (finding,) = check_audits(await read_snapshot(api))
        assert finding.severity == "warning" and "namespaces blue, red share" in finding.problem
        (told,) = await until(lambda: stack.events("SharedMemoryExposed", "red"))
        assert "blue" not in told and not stack.events("SharedMemoryExposed", "plain")
        await asyncio.to_thread(stack.admin.delete, f"{NAMESPACES}/blue/pods/p")
        await until(lambda: not is_warned())
    await kubelet.stop()
