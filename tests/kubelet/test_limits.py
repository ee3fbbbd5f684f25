"""Isolation, metering and tokens under a real kubelet, with real PIDs on simulated cards."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpuslice.domain import names
from gpuslice.domain.quantity import GI
from gpuslice.kube.devices import DETAILS_ANNOTATION
from gpuslice.sim.cluster import Child, free_port
from tests.stack import Stack
from tests.support.cluster import DEVICES, EVENTS, NAMESPACES, NODES, PODS
from tests.support.grants import bind, published_uuids, slice_limits
from tests.support.kubelet import KubeletNode, container, pod
from tests.support.libraries import idle_library
from tests.support.standin_mps import StandInMps
from tests.support.versions import NEWEST, OLDEST
from tests.support.wait import eventually

TOKENS = "kuscale.com/token"
ENFORCEMENT = "gpuslice.io/enforcement"
UNSEEN = "no process has been seen under it yet"
LIMITS = "/var/run/gpuslice/limits.json"


class Machine:
    def __init__(self, kubelet: KubeletNode, tmp_path: Path) -> None:
        self.kubelet, self.admin = kubelet, kubelet.plane.admin
        self.state = kubelet.kubelet_dir / "gpuslice"
        self.library = tmp_path / "library.so"
        self.port = free_port()
        self._conditions = tmp_path / "conditions.json"
        self._agent: Child | None = None
        self.load()

    def restart_agent(self, *flags: str) -> None:
        self.kill_agent()
        self._agent = self.kubelet.start_agent(
            *("--simulate=t4:2", f"--simulate-conditions={self._conditions}"),
            *("--meter-seconds=0.2", "--grace-seconds=1", f"--listen=127.0.0.1:{self.port}"),
            *flags,
        )
        self.cards = published_uuids(self.admin, self.kubelet.name)
        eventually(lambda: self.offered(names.GPU_SHARED) == "200")

    def kill_agent(self) -> None:
        if self._agent:
            self._agent.kill()
            self._agent = None
            eventually(lambda: self.offered(names.GPU_SHARED) == "0")

    def offered(self, resource: str) -> str:
        return self.admin.get(f"{NODES}/{self.kubelet.name}")["status"]["allocatable"][resource]

    def load(self, *cards: list[tuple[int, int, int]]) -> None:
        """For each card, the PID, bytes and percent of each process."""
        keys = ("pid", "memoryBytes", "corePercent")
        listed = [
            {"minor": minor, "processes": [dict(zip(keys, each, strict=True)) for each in card]}
            for minor, card in enumerate(cards)
        ]
        self._conditions.write_text(json.dumps({"version": 1, "cards": listed}))

    def run(
        self,
        name: str,
        limits: dict[str, Any],
        script: str = "",
        frameworks: str = "",
        **details: Any,
    ) -> None:
        manifest = pod(name, container("main", limits, f"{script}\nenv; exec sleep 3600") | details)
        if frameworks:
            manifest["metadata"]["annotations"] = {names.FRAMEWORKS: frameworks}
        bind(self.admin, self.admin.create(PODS, manifest), self.kubelet.name, self.cards)

    def started(self, name: str) -> dict[str, str]:
        eventually(lambda: self.pod(name)["status"]["phase"] == "Running", timeout=60)
        return eventually(lambda: self.kubelet.environment(name, "main"))

    def pod(self, name: str) -> dict[str, Any]:
        return self.admin.get(f"{PODS}/{name}")

    def cpu_quota(self, name: str) -> str:
        files = (self.kubelet.cgroup(name) / file for file in ("cpu.max", "cpu.cfs_quota_us"))
        return next(filter(Path.exists, files)).read_text().split()[0]

    def inside(self, name: str, path: str) -> Path:
        return Path(f"/proc/{self.kubelet.pid(name)}/root{path}")

    def enforcement(self, name: str) -> tuple[str, ...]:
        text = eventually(lambda: self.pod(name)["metadata"]["annotations"][ENFORCEMENT])
        return tuple(json.loads(text)["containers"]["main"].values())

    def details(self) -> dict[str, Any]:
        device = self.admin.get(f"{DEVICES}/{self.kubelet.name}")
        return json.loads(device["metadata"]["annotations"][DETAILS_ANNOTATION])

    def over_grant(self) -> list[tuple[str, str, int]]:
        cards = self.details().get("cards", {}).values()
        listed = (each for card in cards for each in card.get("overGrant", ()))
        return [(each["pod"], each["container"], each["excessBytes"]) for each in listed]

    def events(self, name: str) -> str:
        about = (e for e in self.admin.list(EVENTS) if e["involvedObject"]["name"] == name)
        return "\n".join(f"{event['reason']}: {event['message']}" for event in about)

    def metric(self, name: str, **labels: str) -> list[float]:
        text = httpx.get(f"http://127.0.0.1:{self.port}/metrics", trust_env=False).text
        samples = (
            each for family in text_string_to_metric_families(text) for each in family.samples
        )
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]


@pytest.fixture
def machine(kubelet: KubeletNode, tmp_path: Path) -> Machine:
    return Machine(kubelet, tmp_path)


@pytest.mark.parametrize("version", [NEWEST])
def test_each_provider_reaches_its_containers(
    machine: Machine,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    request: pytest.FixtureRequest,
) -> None:
    library = f"--isolation-library={machine.library}"
    first = idle_library(machine.library, "hami one").read_bytes()
    machine.restart_agent("--isolation=hami-core", library)
    switch = [{"name": "CUDA_DISABLE_CONTROL", "value": "true"}]
    machine.run("hami", slice_limits(1024, core=20, cards=2), env=switch)
    machine.run("cheat", slice_limits(100), env=[{"name": "CUDA_DEVICE_SM_LIMIT", "value": "0"}])
    wanted = {"CUDA_DEVICE_MEMORY_LIMIT_1": "1024m", "CUDA_DEVICE_SM_LIMIT": "20"}
    wanted |= {names.MEMORY_FRACTION_ENV: "1", names.POOL_FRACTION_ENV: "0.5"}
    assert wanted.items() <= machine.started("hami").items()
    preloaded = machine.inside("hami", "/etc/ld.so.preload").read_text().strip()
    assert preloaded == "/usr/local/vgpu/libvgpu.so"
    assert machine.inside("hami", "/usr/local/vgpu/gpuslice.cache").stat().st_mode & 0o777 == 0o666
    with pytest.raises(OSError, match="Read-only"):
        machine.inside("hami", "/etc/ld.so.preload").write_text("")
    assert machine.enforcement("hami") == ("hami-core", "watched", "watched", UNSEEN)
    assert machine.details()["enforcement"]["provider"] == "hami-core"
    # The image's programs are static, so they load no library.
    machine.load([(machine.kubelet.pid("hami"), GI, 0)])
    eventually(lambda: machine.enforcement("hami")[3] == "a process has got past it")
    machine.load()
    eventually(lambda: "sets CUDA_DEVICE_SM_LIMIT" in machine.events("cheat"))
    assert machine.pod("cheat")["status"]["phase"] != "Running"

    # Its directory must go although the agent did not see it end.
    machine.kill_agent()
    machine.admin.delete(f"{PODS}/cheat")
    idle_library(machine.library, "vgpu config header mismatch")
    machine.restart_agent("--isolation=vgpu-manager", library)
    kept = [f"{machine.pod('hami')['metadata']['uid']}_main"]
    eventually(lambda: [path.name for path in (machine.state / "containers").iterdir()] == kept)
    machine.run("vgpu", slice_limits(2048, core=30))
    wanted = {"CUDA_MEM_LIMIT_0": "2048m", "CUDA_CORE_LIMIT_0": "30", "VGPU_POD_NAME": "vgpu"}
    wanted[names.MEMORY_FRACTION_ENV] = "1"
    assert wanted.items() <= machine.started("vgpu").items()
    home = machine.inside("vgpu", "/etc/vgpu-manager")
    assert machine.inside("vgpu", "/etc/ld.so.preload").read_text().endswith("libvgpu-control.so\n")
    assert (home / "driver/libvgpu-control.so").read_bytes() == machine.library.read_bytes()
    assert machine.cards[0].encode() in (home / "config/vgpu.config").read_bytes()
    assert (home / ".host_proc/1/cgroup").exists()
    assert machine.inside("hami", preloaded).read_bytes() == first

    mps = StandInMps(tmp_path / "nvidia-bin")
    request.addfinalizer(mps.kill_daemons)
    monkeypatch.setenv("PATH", f"{mps.directory}:{os.environ['PATH']}")
    command = [sys.executable, "-m", "gpuslice", "mps-daemon", f"--state-dir={machine.state}"]
    with Child(command, tmp_path / "mps-daemon.log"):
        machine.restart_agent("--isolation=mps")
        assert eventually(mps.daemons)[0]["cards"] == ",".join(sorted(machine.cards))
        machine.run("mps", slice_limits(3072, core=25, cards=2))
        environment = machine.started("mps")
        assert environment["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=3072M,1=3072M"
        assert environment["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"
        assert environment[names.MEMORY_FRACTION_ENV] == "0.2"
        assert machine.inside("mps", environment["CUDA_MPS_PIPE_DIRECTORY"] + "/control").exists()
        assert machine.enforcement("mps") == ("mps", "watched", "watched", UNSEEN)
        (server := tmp_path / "nvidia-cuda-mps-server").symlink_to(shutil.which("sleep"))
        with Child([str(server), "600"], tmp_path / "server.log") as running:
            machine.load(*[[(running.pid, GI, 0)]] * 2)
            eventually(lambda: machine.enforcement("mps") == ("mps", "watched", "enforced"))
        machine.load()
        assert machine.enforcement("hami")[0] == "hami-core"

        mps.kill_daemons()
    machine.run("unprotected", slice_limits(100))
    eventually(lambda: "MPS daemon" in machine.events("unprotected"), timeout=30)
    assert machine.pod("unprotected")["status"]["phase"] != "Running"


@pytest.mark.parametrize("version", [OLDEST])
def test_a_greedy_pod_is_evicted_and_tokens_follow_the_load(machine: Machine, stack: Stack) -> None:
    stack.start_extender()
    machine.restart_agent("--evict-over-grant", "--tokens=900")
    eventually(lambda: machine.offered(TOKENS) == "900")
    machine.run("greedy", slice_limits(1024))
    own = {"metadata": {"name": "own"}, "data": {"TF_FORCE_GPU_ALLOW_GROWTH": "false"}}
    machine.admin.create(f"{NAMESPACES}/default/configmaps", own)
    machine.run(
        "modest",
        slice_limits(2048),
        'echo "ARGUMENTS=$*"',
        "jax,pytorch,tensorflow",
        args=["sh", "--grant=$(GPUSLICE_MEMORY_FRACTION)", "--pool=$(GPUSLICE_POOL_FRACTION)"],
        env=[
            {"name": "XLA_CLIENT_MEM_FRACTION", "value": "0.01"},
            {"name": "IN_ENV", "value": "$(GPUSLICE_MEMORY_FRACTION)"},
        ],
        envFrom=[{"configMapRef": {"name": "own"}}],
    )
    spin = "(until [ -e /spin ]; do sleep 0.2; done; while [ -e /spin ]; do :; done) &"
    machine.run("budget", slice_limits(1024, core=30) | {TOKENS: 160}, f"cat {LIMITS}; {spin}")
    machine.run("poor", slice_limits(100, core=30) | {TOKENS: 99})
    for name in ("greedy", "modest", "budget"):
        machine.started(name)
    sizing = {
        "ARGUMENTS": "--grant=0.1333 --pool=0.06666",
        "IN_ENV": "$(GPUSLICE_MEMORY_FRACTION)",
        "PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.06666",
        "TF_FORCE_GPU_ALLOW_GROWTH": "false",
        "XLA_CLIENT_MEM_FRACTION": "0.01",
    }
    eventually(lambda: sizing.items() <= machine.started("modest").items())
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in machine.started("modest")
    assert "write at least 100" in eventually(lambda: machine.pod("poor")["status"]["message"])
    assert machine.enforcement("modest") == ("none", "watched", "watched")
    greedy, modest, budget = map(machine.kubelet.pid, ("greedy", "modest", "budget"))

    machine.load(
        [(greedy, 3 * GI, 0), (modest, 2 * GI, 7)], [(os.getpid(), 4 * GI, 0), (modest, GI, 0)]
    )
    eventually(lambda: "GpuEvicted" in machine.events("greedy"))
    assert f"main uses 3Gi of {machine.cards[0]}, and was granted 1Gi" in machine.events("greedy")
    eventually(lambda: "greedy" not in [p["metadata"]["name"] for p in machine.admin.list(PODS)])
    assert "Gpu" not in machine.events("modest")
    assert machine.kubelet.pid("modest") == modest
    assert machine.metric("gpuslice_container_memory_used_bytes", pod="modest") == [2 * GI]
    assert machine.metric("gpuslice_container_core_used_percent", pod="modest") == [7]
    assert machine.metric("gpuslice_container_idle_seconds", pod="modest") == [0]
    assert machine.metric("gpuslice_slice_compute_gpu_seconds_total", pod="modest")[0] > 0
    eventually(lambda: machine.details()["cards"][machine.cards[1]]["unmanagedBytes"] == 5 * GI)
    assert f"default/modest uses {machine.cards[1]}, which" in str(machine.details()["findings"])
    eventually(lambda: machine.over_grant() == [])

    def split(limits: dict[str, Any]) -> tuple[int, int]:
        return limits["tokens"]["cpuPercent"], limits["gpus"][0]["core"]

    def applied() -> tuple[int, int]:
        limits = json.loads(machine.inside("budget", LIMITS).read_text())
        cpu, gpu = split(limits)
        if cpu + 3 * gpu > 160:
            raise RuntimeError(f"over budget: {limits}")
        assert machine.cpu_quota("budget") == str(cpu * 1000)
        assert (limits["tokens"]["cpuApplied"], limits["tokens"]["gpuApplied"]) == (True, False)
        return cpu, gpu

    assert split(json.loads(machine.kubelet.output("budget", "main").splitlines()[0])) == (70, 30)
    machine.load([(budget, GI, 90)])
    eventually(lambda: applied() == (10, 50))
    machine.load([(budget, GI, 90), (modest, GI, 80)])
    eventually(lambda: applied() == (70, 30))

    # Now wanting both, it wins CPU back from the loan.
    machine.load([(budget, GI, 90)])
    eventually(lambda: applied() == (10, 50))
    machine.inside("budget", "/spin").touch()
    eventually(lambda: applied()[0] >= 16)
    machine.inside("budget", "/spin").unlink()
    eventually(lambda: applied() == (10, 50))
    assert "findings" not in machine.details()

    machine.restart_agent("--tokens=900", "--tokens-observe-only", "--grace-seconds=600")
    machine.load([(budget, GI, 20), (modest, 5 * GI, 0)])
    eventually(lambda: machine.over_grant() == [("modest", "main", 3 * GI)])
    advice = machine.inside("budget", LIMITS)
    eventually(lambda: split(json.loads(advice.read_text())) == (70, 30))
    assert machine.cpu_quota("budget") == "10000"
    assert json.loads(advice.read_text())["tokens"]["cpuApplied"] is False

    machine.load([(budget, 2 * GI, 0), (modest, GI, 0)])
    eventually(lambda: machine.over_grant() == [("modest", "main", 3 * GI), ("budget", "main", GI)])
    machine.admin.delete(f"{PODS}/modest")
    eventually(lambda: machine.over_grant() == [("budget", "main", GI)])
    assert machine.details()["cards"][machine.cards[0]]["unmanagedBytes"] == GI
