"""NVIDIA's config format, and which devices its rules pick."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from gpuslice.cli import app
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import Mode
from gpuslice.domain.quantity import GI
from gpuslice.domain.sharing.geometry import Piece
from gpuslice.formats.sharing_config import Config, Flags, parse_config
from gpuslice.formats.sharing_document import ConfigError, Value
from gpuslice.sim.cluster import ControlPlane
from gpuslice_nodeagent.handover.choice import HostFacts, Method, choose
from gpuslice_nodeagent.handover.edits import attach
from gpuslice_nodeagent.hardware.mig import Instance
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.host.runtime import Runtime
from gpuslice_nodeagent.settings.handover import HandOver, Strategy
from gpuslice_nodeagent.sharing import units
from gpuslice_nodeagent.sharing.goals import assign
from gpuslice_nodeagent.sharing.modes import CardState
from gpuslice_nodeagent.sharing.problems import unmet_features
from gpuslice_nodeagent.sharing.source import pick_entry, with_flags
from tests.support.cluster import NAMESPACES

GPUS = SimulatedBackend("node", "a100-80gb:5").scan().gpus
FULL = """\
version: v1
flags:
  migStrategy: mixed
  nvidiaDriverRoot: /run/nvidia/driver
  gdsEnabled: true
  plugin:
    deviceListStrategy: [envvar, cdi-cri]
    deviceIDStrategy: index
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
    - name: nvidia.com/gpu
      replicas: 4
  mps:
    resources:
    - name: gpu
      rename: gpu-half
      replicas: 2
      devices: [1]
"""


def rules_of(*entries: str, section: str = "timeSlicing"):
    return parse_config(
        f"sharing: {{{section}: {{resources: [{', '.join(entries)}]}}}}".encode()
    ).rules


def test_a_full_config_is_read_and_flags_without_meaning_are_named():
    config = parse_config(FULL.encode())

    assert [(r.advertised_as, r.replicas, r.devices, r.mps, r.one_only) for r in config.rules] == [
        ("nvidia.com/gpu-half", 2, ("1",), True, True),
        ("nvidia.com/gpu.shared", 4, None, False, False),
    ]
    assert [warning.partition(" is ignored")[0] for warning in config.warnings] == [
        "line 8: flags.plugin.deviceIDStrategy",
    ]
    assert with_flags(HandOver(), config.flags) == HandOver(
        strategies=frozenset({Strategy.ENVVAR, Strategy.CDI_CRI}),
        dev_root=Path("/run/nvidia/driver"),
        features=frozenset({"gds"}),
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("resources: {gpus: [{pattern: '*', name: a}]}", "resources is ignored: NVIDIA's plugin"),
        ("imex: {channelIDs: [0], required: true}", "imex.channelIDs is ignored"),
        ("flags: {failOnInitError: false}", "flags.failOnInitError is ignored"),
        ("flags: {mpsRoot: /run/nvidia/mps}", "flags.mpsRoot is ignored: MPS keeps"),
        ("flags: {useNodeFeatureAPI: true}", "flags.useNodeFeatureAPI is ignored: only GPU"),
        ("flags: {gfd: {oneshot: true}}", "flags.gfd is ignored: only GPU"),
        ("flags: {deviceDiscoveryStrategy: tegra}", "flags.deviceDiscoveryStrategy is ignored"),
        ("flags: {gdsEnabled: 'true'}", "flags.gdsEnabled must be true or false"),
        ("flags: {plugin: {cdiAnnotationPrefix: x/}}", "cdiAnnotationPrefix is ignored"),
        ("flags: {plugin: {nvidiaCTKPath: /a}}", "nvidiaCTKPath is ignored: the agent finds"),
        ("flags: {plugin: {containerDriverRoot: /a}}", "containerDriverRoot is ignored"),
        ("flags: {deviceListStrategy: envvar}", "it belongs in flags.plugin"),
        ("migStrategy: single", "migStrategy is ignored: it belongs in flags"),
        ("sharing: {resources: [a]}", "it belongs in timeSlicing or mps"),
        ("sharing: {time-slicing: {}}", "no such key, but it has timeSlicing"),
        (
            "sharing: {mps: {failRequestsGreaterThanOne: false, "
            "resources: [{name: gpu, replicas: 2}]}}",
            "failRequestsGreaterThanOne gives a container one card at most",
        ),
    ],
)
def test_a_key_that_cannot_mean_the_same_is_named_with_the_reason(text, said):
    (warning,) = parse_config(f"version: v1\n{text}".encode()).warnings
    assert warning.startswith("line 2: ") and said in warning


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        "version: ''",
        "imex: {channelIDs: [], required: false}\nresources: {}",
        "flags: {gdsEnabled: false, mpsRoot: '', deviceDiscoveryStrategy: auto, gfd: {}}",
        "flags: {plugin: {cdiAnnotationPrefix: cdi.k8s.io/, deviceIDStrategy: uuid}}",
    ],
)
def test_nvidias_defaults_pass_without_a_word(text):
    assert parse_config(text.encode()) == Config()


def test_a_flood_of_unknown_keys_is_counted():
    keys = "".join(f"key{number}: 1\n" for number in range(1016))
    warnings = parse_config(f"version: v1\n{keys}".encode()).warnings
    assert (len(warnings), warnings[-1]) == (17, "1,000 more keys are ignored")


def test_a_mapping_that_is_merged_many_times_is_read_once(monkeypatch):
    keys, text = [], Value.text
    monkeypatch.setattr(Value, "text", lambda it: keys.append(it.node.value) or text(it))
    levels = "".join(f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}]}}\n" for n in range(7))

    config = parse_config(f"m0: &m0 {{migStrategy: single}}\n{levels}flags: *m7".encode())

    assert (config.flags.mig_strategy, keys.count("migStrategy")) == ("single", 1)


def test_features_reach_nvidias_runtime_or_are_reported():
    flags = parse_config(b"flags: {gdsEnabled: true, mofedEnabled: true}").flags
    asked = with_flags(HandOver(), flags)
    by_runtime = choose(asked, HostFacts(runtime=Runtime(nvidia_is_default=True)))
    by_cdi = Method(strategies=frozenset({Strategy.CDI_CRI}))

    assert attach("main", ["GPU-a"], (), by_runtime).envs == {
        "NVIDIA_VISIBLE_DEVICES": "GPU-a",
        "NVIDIA_GDS": "enabled",
        "NVIDIA_MOFED": "enabled",
    }
    assert unmet_features(flags.features, by_runtime) == []
    unmet = unmet_features(flags.features, by_cdi)
    assert [each.split()[0] for each in unmet] == ["flags.gdsEnabled", "flags.mofedEnabled"]


def test_the_command_line_beats_the_config():
    own = HandOver(strategies=frozenset({Strategy.VOLUME_MOUNTS}))
    assert with_flags(own, Flags(list_strategies=frozenset({"envvar"}))) == own


@pytest.mark.parametrize(
    "content",
    [
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n").encode(),
        f"---\n{FULL}---\n".encode(),
        FULL.replace("timeSlicing", "timeslicing").encode(),
        FULL.replace("replicas: 4", "<<: {replicas: 4}").encode(),
        json.dumps(yaml.safe_load(FULL), indent="\t").encode(),
        f"\t{json.dumps(yaml.safe_load(FULL))}\t\n".encode("utf-16"),
        f"\ufeff{FULL}".encode("utf-8-sig"),
        json.dumps(yaml.safe_load(FULL), separators=(",", ":")).replace("/", "\\/").encode(),
    ],
    ids=[
        "bom",
        "utf-16",
        "crlf",
        "markers",
        "case",
        "merge",
        "json-tabs",
        "tabs-around",
        "two-boms",
        "json-compact",
    ],
)
def test_other_spellings_read_the_same(content):
    def meaning(config):
        return [replace(rule, origin="") for rule in config.rules], config.flags

    assert meaning(parse_config(content)) == meaning(parse_config(FULL.encode()))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("v1", "v2", "line 1: version must be one of v1, not 'v2'"),
        ("replicas: 4", "replicas: 0", r"line 14: .*resources\[0\].replicas must be a whole"),
        ("replicas: 4", "replicas: '4'", "line 14: .* without quotes"),
        ("replicas: 4", "replicas: 010", "line 14: .* not '010'"),
        ("replicas: 4", "replica: 4", "line 13: .* needs the key 'replicas'"),
        ("replicas: 2", "replicas: 49", "line 19: .* from 1 to 48"),
        ("[1]", "[one]", r"line 20: sharing.mps.resources\[0\].devices\[0\] must be an index"),
        ("[1]", "0", "line 20: .*devices must be a whole number"),
        ("[1]", "['0:1']", "line 17: .* which MPS cannot share"),
        ("gpu-half", "example.com/gpu", "line 18: .*rename gives"),
        ("cdi-cri", "cdi", r"line 7: flags.plugin.deviceListStrategy\[1\] must be one of"),
        ("Default: true", "Default: 'true'", "line 11: .* must be true or false"),
        ("  gdsEnabled", "  migStrategy", "line 5: .* is given twice, first on line 3"),
        ("  gdsEnabled", "\tgdsEnabled", "line 5: not valid YAML"),
        ("version: ", "version:\xa0", "line 1: replace the no-break space"),
        ("mixed", "\0", "line 3: not valid YAML"),
        ("mixed", "[" * 5000, "line 3: it is nested deeper than 16 levels"),
        ("mixed", "[&a x" + ", *a" * 17 + "]", "line 3: it has more than 16 aliases"),
        ("mixed", "x" * 70_000, "larger than the limit of 64KiB"),
        ("flags:", "flags: &all\n  <<: *all", "merges itself"),
        ("version: v1", "kind: ConfigMap", "line 1: kind belongs to a Kubernetes object"),
        (FULL, "# nothing\n", "the config is empty"),
        (FULL, "- a\n", "line 1: the config must be a mapping"),
    ],
    ids=lambda text: text[:16],
)
def test_a_bad_config_names_its_line_and_key(old, new, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(FULL.replace(old, new).encode())


def test_lists_choose_before_counts_and_counts_before_all():
    instances = tuple(
        Instance(piece=Piece("3g.40gb", 4 * n), gpu_instance=n + 1, uuid=f"MIG-{n}", index=n)
        for n in range(2)
    )
    cards = [(gpu, CardState()) for gpu in GPUS[:4]]
    cards.append((GPUS[4], CardState(mode=Mode.MIG, adopted=True, instances=instances)))
    rules = rules_of(
        "{name: gpu, replicas: 2}",
        "{name: gpu, replicas: 3, devices: 1}",
        f"{{name: gpu, replicas: 4, devices: [0, {GPUS[2].uuid.upper()}, 9]}}",
        "{name: mig-3g.40gb, replicas: 5, devices: [4:1]}",
        f"{{name: mig-3g.40gb, replicas: 6, devices: [MIG-{GPUS[4].uuid}/1/0]}}",
    )

    chosen, (warning,) = assign(rules, cards)

    uuids = [*(gpu.uuid for gpu in GPUS[:4]), "MIG-0", "MIG-1"]
    assert {uuid: rule.replicas for uuid, rule in chosen.items()} == dict(
        zip(uuids, (4, 3, 4, 2, 6, 5), strict=True)
    )
    assert "resources[2]" in warning and warning.endswith("for: 9")


def test_mps_replicas_keep_their_limits_while_one_is_held():
    def replicas(count):
        (rule,) = rules_of(f"{{name: gpu, replicas: {count}}}", section="mps")
        return units.replica_units(GPUS[0], rule)

    halves, quarters = replicas(2), replicas(4)

    assert [unit.limits for unit in quarters] == [(20 * GI, 25)] * 4
    assert units.succeeding(halves, quarters, {halves[1].key}) == (halves[1],)
    assert units.succeeding(halves, quarters, set()) == tuple(quarters)
    assert "the limit is 1" in units.objection(quarters[:2])


@pytest.mark.parametrize(("packed", "card"), [(False, 1), (True, 0)])
def test_a_replica_goes_to_the_least_used_card_unless_packed(packed, card):
    (rule,) = rules_of("{name: gpu, replicas: 3}")
    offered = {unit.id: unit for gpu in GPUS[:2] for unit in units.replica_units(gpu, rule)}

    (chosen,) = units.preferred(offered, list(offered)[1:], [], 1, packed=packed)

    assert offered[chosen].card == GPUS[card].uuid


def test_an_unlabelled_node_takes_the_default_entry_or_the_only_one():
    assert pick_entry({"a": "", "default": ""}, {}) == "default"
    assert pick_entry({"a": ""}, {}) == "a"
    assert pick_entry({"a": "", "b": ""}, {}) is None
    with pytest.raises(ConfigError, match="has no key 'c'"):
        pick_entry({"default": ""}, {"nvidia.com/device-plugin.config": "c"})


def test_a_named_default_yields_only_to_the_label():
    data = {"any": "", "default": "", "a100": ""}
    assert pick_entry(data, {}, "any") == "any"
    assert pick_entry(data, {"nvidia.com/device-plugin.config": "a100"}, "any") == "a100"
    with pytest.raises(ConfigError, match="has no key 'all', which --default-config names"):
        pick_entry(data, {}, "all")


def test_timeslicing_prints_a_config_and_applies_it_beside_other_keys(control_plane: ControlPlane):
    def run(*flags):
        flags = ["timeslicing", f"--kubeconfig={control_plane.kubeconfig}", *flags]
        return CliRunner().invoke(app, flags, catch_exceptions=False).stdout

    assert yaml.safe_load(run("--replicas=4"))["sharing"]["timeSlicing"] == {
        "renameByDefault": False,
        "failRequestsGreaterThanOne": True,
        "resources": [{"name": "nvidia.com/gpu", "replicas": 4}],
    }
    run("--replicas=2", "--apply")
    other = run("--replicas=3", "--apply", "--key=other", "--rename")
    default = run("--replicas=8", "--apply")

    stored = control_plane.admin.get(f"{NAMESPACES}/kube-system/configmaps/gpuslice-sharing")
    assert stored["data"] == {"default": default, "other": other}
    assert parse_config(default.encode()).warnings == ()
    with pytest.raises(UserError, match="from 2 to 10000"):
        run("--replicas=1")
