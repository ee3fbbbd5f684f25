"""The MPS supervisor against stand-ins for NVIDIA's programs."""

import asyncio

import pytest

from gpuslice.domain.quantity import GI
from gpuslice_nodeagent.mps.daemon import MpsDaemon
from gpuslice_nodeagent.mps.files import MpsError
from gpuslice_nodeagent.mps.supervisor import supervise
from tests.support.wait import eventually_async as until


async def test_the_compute_mode_is_restored_even_after_a_crash(mps, start_supervisor, socket_dir):
    daemon = MpsDaemon(socket_dir, "both")
    mps.set_compute_mode("GPU-b", "Prohibited")
    daemon.request(["GPU-a", "GPU-b"])
    assert "is `gpuslice mps-daemon` running" in await daemon.objection()

    supervisor = start_supervisor(socket_dir)
    (running,) = await until(mps.daemons, 30)
    assert (running["cards"], running["flags"]) == ("GPU-a,GPU-b", ["-d", "-multiuser-server"])
    await until(lambda: mps.compute_mode("GPU-b") == "Exclusive_Process")
    assert await daemon.objection() is None
    with pytest.raises(MpsError, match="another gpuslice mps-daemon"):
        await supervise(socket_dir, multiuser=True)

    supervisor.kill()
    mps.kill_daemons()
    assert "does not answer" in await daemon.objection()
    assert not daemon.release()
    assert mps.compute_mode("GPU-b") == "Exclusive_Process"

    successor = asyncio.create_task(supervise(socket_dir, multiuser=False))
    await until(daemon.release)
    assert (mps.compute_mode("GPU-a"), mps.compute_mode("GPU-b")) == ("Default", "Prohibited")

    daemon.request(["GPU-a"])
    await until(mps.daemons)
    successor.cancel()
    await asyncio.wait([successor])
    assert (mps.daemons(), mps.compute_mode("GPU-a")) == ([], "Default")


def test_limits_use_the_containers_own_device_numbers(socket_dir):
    edits = MpsDaemon(socket_dir, "both").client_edits([20 * GI, GI // 2], 25)
    assert edits.envs["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=20480M,1=512M"


@pytest.mark.parametrize("driver", [535, 550])
async def test_it_starts_on_a_driver_without_multiuser_and_under_a_long_path(
    mps, start_supervisor, tmp_path, driver
):
    mps.set_driver(driver)
    daemon = MpsDaemon(state := tmp_path / ("long" * 30), "GPU-a")
    daemon.request(["GPU-a"])
    supervisor = start_supervisor(state)
    await until(lambda: mps.compute_mode("GPU-a") == "Exclusive_Process", 30)
    assert [each["flags"] for each in mps.daemons()] == [["-d"]]
    assert await daemon.objection() is None
    assert "one user ID at a time" in supervisor.output()


async def test_no_failed_start_leaves_a_card_in_exclusive_mode(mps, start_supervisor, socket_dir):
    daemon, other = MpsDaemon(socket_dir, "a"), MpsDaemon(socket_dir, "b")
    daemon.request(["GPU-a"])
    other.request(["GPU-b", "GPU-stubborn"])
    supervisor = start_supervisor(socket_dir)
    await until(lambda: "Insufficient Permissions" in supervisor.output(), 30)
    assert "Insufficient Permissions" in await other.objection()
    await until(other.release)
    assert (mps.compute_mode("GPU-a"), mps.compute_mode("GPU-b")) == (
        "Exclusive_Process",
        "Default",
    )

    mps.break_daemon()
    mps.kill_daemons()
    await until(lambda: mps.compute_mode("GPU-a") == "Default")
    mps.break_daemon(False)
    await until(lambda: mps.compute_mode("GPU-a") == "Exclusive_Process")
    assert await daemon.objection() is None
