"""Stand-ins for nvidia-ctk and nvidia-container-runtime: `standin_toolkit.py ROOT NAME ARGS`.

Both learn the cards from usr/gpus.json in the driver's root, where the real ones ask NVML. They
mount each library under its soname, and so need none of the real ones' hooks.
"""

import argparse
import json
import os
import sys
import tomllib
from pathlib import Path

CONTROL_NODES = {"nvidiactl": (195, 255), "nvidia-uvm": (510, 0)}
# In place of what the kernel module knows.
DRIVER_STATE = "/run/standin-driver"
_CONFIGS = ("usr/local/nvidia/toolkit/.config", "etc")
_MOUNTS = "/var/run/nvidia-container-devices/"
_AUTOMATIC = "runtime.nvidia.com/gpu="


def _fail(message):
    sys.exit(f'time="{os.times().elapsed}" level=error msg="{message}"')


def _spec(host, driver_root, dev_root, wanted):
    def on_host(path):
        return host / str(path).lstrip("/")

    def nodes(names):
        # As the real one does, it leaves out a node that is not there.
        there = (name for name in names if on_host(f"{dev_root}/dev/{name}").exists())
        return [{"path": f"/dev/{it}", "hostPath": str(Path(dev_root, "dev", it))} for it in there]

    libraries = [
        path
        for name in ("cuda", "nvidia-ml")
        for path in on_host(driver_root).glob(f"usr/lib64/lib{name}.so.*.*")
    ]
    if not libraries:
        _fail("failed to initialize NVML: ERROR_LIBRARY_NOT_FOUND")
    known = json.loads(on_host(f"{driver_root}/usr/gpus.json").read_text())
    devices = {name: known.get(name) for name in wanted or known}
    if not devices:
        _fail("invalid spec, no devices")
    if None in devices.values():
        _fail("failed to get device handle: GPU is lost")
    mounts = [
        {
            "hostPath": f"/{path.relative_to(host)}",
            "containerPath": f"/usr/lib/{path.name.partition('.so')[0]}.so.1",
            "options": ["ro", "nosuid", "nodev", "rbind"],
        }
        for path in libraries
    ]
    if on_host(f"{DRIVER_STATE}/pages.0").exists():
        mounts.append(
            {"hostPath": DRIVER_STATE, "containerPath": DRIVER_STATE, "options": ["rbind"]}
        )
    devices["all"] = [node for each in devices.values() for node in each]
    return {
        "cdiVersion": "0.5.0",
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": nodes(names)}}
            for name, names in devices.items()
        ],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": nodes(CONTROL_NODES),
            "mounts": mounts,
        },
    }


def _ctk(host, arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("group", choices=["cdi", "system"])
    parser.add_argument("command", choices=["generate", "create-device-nodes"])
    parser.add_argument("--driver-root", default="/")
    parser.add_argument("--dev-root")
    if arguments[0] == "system":
        parser.add_argument("--control-devices", action="store_true", required=True)
        parser.add_argument("--load-kernel-modules", action="store_true")
        flags = parser.parse_args(arguments)
        for name, numbers in CONTROL_NODES.items():
            path = host / (flags.dev_root or flags.driver_root).lstrip("/") / "dev" / name
            if not path.exists():
                make_node(path, *numbers)
        return
    parser.add_argument("--format", choices=["json"], required=True)
    parser.add_argument("--device-name-strategy", choices=["uuid"], required=True)
    parser.add_argument("--vendor", default="nvidia.com")
    parser.add_argument("--nvidia-cdi-hook-path")
    parser.add_argument("--device-id", action="append")
    flags = parser.parse_args(arguments)
    spec = _spec(host, flags.driver_root, flags.dev_root or flags.driver_root, flags.device_id)
    scratch = host / os.environ.get("TMPDIR", "/tmp").lstrip("/")
    if not os.access(scratch, os.W_OK):
        _fail(f"failed to write CDI spec to STDOUT: open {scratch}: read-only file system")
    json.dump(spec | {"kind": f"{flags.vendor}/gpu"}, sys.stdout)


def _runtime(host, arguments):
    if "create" in arguments:
        path = Path(arguments[arguments.index("--bundle") + 1], "config.json")
        container = json.loads(path.read_text())
        _inject(host, container)
        path.write_text(json.dumps(container))
    os.execvp("runc", ["runc", *arguments])


def _inject(host, container):
    files = (host / it / "nvidia-container-runtime/config.toml" for it in _CONFIGS)
    config = next((tomllib.loads(path.read_text()) for path in files if path.exists()), {})
    variables = dict(each.split("=", 1) for each in container["process"]["env"])
    wanted = []
    if config.get("accept-nvidia-visible-devices-as-volume-mounts"):
        places = (mount["destination"] for mount in container["mounts"])
        wanted = [place.removeprefix(_MOUNTS) for place in places if place.startswith(_MOUNTS)]
    if not wanted and config.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True):
        wanted = variables.get("NVIDIA_VISIBLE_DEVICES", "void").split(",")
    if wanted in ([], ["void"]):
        return
    in_cdi_mode = config.get("nvidia-container-runtime", {}).get("mode") == "cdi"
    if in_cdi_mode and not all(it == "all" or it.startswith(_AUTOMATIC) for it in wanted):
        _fail(f"unresolvable CDI devices management.nvidia.com/gpu={wanted[0]}")
    root = config.get("nvidia-container-cli", {}).get("root", "/")
    names = [it.removeprefix(_AUTOMATIC) for it in wanted if it != "all"]
    spec = _spec(host, root, root, names)
    edits, devices = spec["containerEdits"], container["linux"].setdefault("devices", [])
    for node in edits["deviceNodes"] + spec["devices"][-1]["containerEdits"]["deviceNodes"]:
        if all(node["path"] != each["path"] for each in devices):
            number = Path(node["hostPath"]).stat().st_rdev
            numbers = {"major": os.major(number), "minor": os.minor(number)}
            devices.append({"path": node["path"], "type": "c", "fileMode": 0o666, **numbers})
    container["mounts"] += [
        {"source": it["hostPath"], "destination": it["containerPath"], "options": it["options"]}
        for it in edits["mounts"]
    ]


def make_node(path, major, minor):
    """A plain file will do where nobody starts a container."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if os.geteuid():
        path.touch()
    else:
        os.mknod(path, 0o20666, os.makedev(major, minor))
        path.chmod(0o666)


if __name__ == "__main__":
    (_ctk if sys.argv[2] == "nvidia-ctk" else _runtime)(Path(sys.argv[1]), sys.argv[3:])
