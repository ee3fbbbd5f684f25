"""What a config makes a node offer, and the labels that say so. The values are NVIDIA's."""

from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuslice.domain.allocation import Slice
from gpuslice.domain.inventory import Inventory, Mode, Offer, Traits
from gpuslice.domain.sharing.geometry import Piece
from gpuslice.domain.sharing.labels import discovery_labels
from gpuslice.formats.sharing_config import MAX_REPLICAS, parse_config
from gpuslice_nodeagent.handover.choice import as_asked
from gpuslice_nodeagent.hardware.mig import Instance
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.device_ids import device_of
from gpuslice_nodeagent.metering.reading import _mps
from gpuslice_nodeagent.mps.daemon import MpsDaemon
from gpuslice_nodeagent.rpc import deviceplugin_pb2 as pb
from gpuslice_nodeagent.settings.handover import HandOver
from gpuslice_nodeagent.sharing import units
from gpuslice_nodeagent.sharing.goals import assign, choose_goals, under_single
from gpuslice_nodeagent.sharing.modes import CardState
from gpuslice_nodeagent.sharing.offers import offers_of, parts_of
from gpuslice_nodeagent.sharing.plugin import PluginContext, _UnitPlugin
from gpuslice_nodeagent.sharing.usage import DeviceUsage

GPUS = SimulatedBackend("node", "a100-80gb:8").scan().gpus
WHOLE, SEVEN = None, ["1g.10gb"] * 7
A100 = "NVIDIA-A100-SXM4-80GB"


def config(entry="", strategy="mixed", section="timeSlicing", more=""):
    sharing = f"sharing: {{{section}: {{resources: [{{{entry}}}], {more}}}}}" if entry else ""
    return parse_config(f"flags: {{migStrategy: {strategy}}}\n{sharing}".encode())


def state_of(card, profiles):
    if profiles is WHOLE:
        return CardState()
    instances = (
        Instance(piece=Piece(it, n), gpu_instance=n, uuid=f"MIG-{card}-{n}", memory_mib=9728)
        for n, it in enumerate(profiles)
    )
    return CardState(mode=Mode.MIG, adopted=True, instances=tuple(instances))


class Node:
    """Once every card has reached its goal."""

    def __init__(self, config, *cuts, spec=None):
        cards, spec = [(GPUS[n], state_of(n, cut)) for n, cut in enumerate(cuts)], spec or {}
        single, unnamed = under_single(config.flags.mig_strategy, cards, spec)
        rules, unmatched = assign(config.rules, cards, single)
        goals = choose_goals(cards, rules, spec, "1", keep_mig=False, single=single)
        self.warnings, self.units, gpus, reached = unnamed + unmatched, [], [], []
        for (gpu, state), goal in zip(cards, goals, strict=True):
            self.units += units.replica_units(gpu, goal.rule) if goal.rule else []
            for it in state.instances:
                self.units += units.instance_units(gpu, it, rules.get(it.uuid), single=goal.single)
            gpus.append(replace(gpu, mode=goal.mode))
            reached.append((replace(state, mode=goal.mode), goal))
        self.offered = Counter(unit.resource.removeprefix("nvidia.com/") for unit in self.units)
        labels = discovery_labels(Inventory(gpus=tuple(gpus), offers=offers_of(reached)))
        self.labels = {key.removeprefix("nvidia.com/"): value for key, value in labels.items()}

    def pick(self, count, taken=0, required=(), packed=False):
        """How many replicas come from each card, when the first `taken` are in use."""
        by_id = {unit.id: unit for unit in self.units}
        ids = units.preferred(by_id, list(by_id)[taken:], required, count, packed=packed)
        assert len(set(ids)) == count
        self.picked = [by_id[each] for each in ids]
        cards = Counter(map(device_of, ids))
        return [cards[gpu.uuid] for gpu in GPUS[:2]]


def test_replicas_are_on_distinct_cards_while_there_are_any():
    one, two = (Node(config("name: gpu, replicas: 8"), *[WHOLE] * n) for n in (1, 2))

    assert one.pick(2) == [2, 0]
    assert units.objection(one.picked) is None
    assert two.pick(2, taken=6) == [1, 1]
    assert two.pick(3, taken=6) == [1, 2]
    assert two.pick(2, taken=8) == [0, 2]
    assert two.pick(2, required=[f"{GPUS[1].uuid}::0"]) == [1, 1]
    assert two.pick(3, taken=6, packed=True) == [2, 1]


def test_a_container_has_its_mps_replicas_on_one_card():
    several = "failRequestsGreaterThanOne: false"
    node = Node(config("name: gpu, replicas: 4", section="mps", more=several), WHOLE, WHOLE)

    assert node.pick(3) in ([3, 0], [0, 3])
    assert node.pick(3, taken=2) == [0, 3]
    assert units.objection(node.picked) is None
    assert node.pick(5, taken=2) == [1, 4]
    assert {unit.card for unit in units.reachable(node.picked)} == {GPUS[1].uuid}


async def test_several_mps_replicas_give_each_process_one_replicas_limits(tmp_path):
    node = Node(config("name: gpu, replicas: 4", section="mps"), WHOLE)
    card = SimpleNamespace(
        gpu=GPUS[0], state=CardState(units=tuple(node.units)), daemon=MpsDaemon(tmp_path, "card")
    )
    hand_over = SimpleNamespace(chosen=as_asked(HandOver()), control_nodes=list)
    context = PluginContext({GPUS[0].uuid: card}, DeviceUsage(None, None), None, hand_over)
    ids = frozenset(unit.id for unit in node.units[:2])

    edits = await _UnitPlugin("nvidia.com/gpu", context).allocate(list(ids))

    assert edits.envs["NVIDIA_VISIBLE_DEVICES"] == GPUS[0].uuid
    assert edits.envs["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=20480M"
    assert edits.envs["GPUSLICE_MEMORY_FRACTION"] == "0.25"
    assert len({mount.container_path for mount in edits.mounts}) == len(edits.mounts)
    entry = CheckpointEntry("uid", "main", ids, {}, "nvidia.com/gpu", edits.envs)
    assert _mps(entry) == (Slice(GPUS[0].uuid, 50, 40 << 30),)


def test_replicas_are_lowered_to_what_the_kubelet_can_read():
    node = Node(config(f"name: gpu, replicas: {MAX_REPLICAS}"), *[WHOLE] * 8)

    listed = [pb.Device(ID=unit.id, health="Unhealthy") for unit in node.units]
    assert pb.ListAndWatchResponse(devices=listed).ByteSize() < 4 << 20
    assert (node.offered, node.labels["gpu.replicas"]) == ({"gpu": 50_000}, "6250")
    assert "gets 6,250 replicas" in node.warnings[0]


@pytest.mark.parametrize(
    ("strategy", "entry", "cuts", "offered", "said"),
    [
        ("single", "name: gpu, replicas: 3", [SEVEN], {"gpu": 21}, ""),
        ("single", "", [SEVEN, SEVEN], {"gpu": 14}, ""),
        ("single", "name: gpu, replicas: 3", [WHOLE], {"gpu": 3}, ""),
        ("single", "name: gpu, replicas: 3", [SEVEN, WHOLE], {"gpu": 21}, "without MIG in slices"),
        ("single", "name: mig-1g.10gb, replicas: 3", [SEVEN], {"gpu": 7}, "finds no"),
        ("single", "", [SEVEN, ["7g.80gb"]], {"mig-1g.10gb": 7, "mig-7g.80gb": 1}, "differ"),
        ("mixed", "name: mig-1g.10gb, replicas: 3", [SEVEN], {"mig-1g.10gb": 21}, ""),
        ("null", "name: gpu, replicas: 3", [SEVEN], {"mig-1g.10gb": 7}, "migStrategy: single"),
        ("none", "", [SEVEN], {"mig-1g.10gb": 7}, "migStrategy none is ignored"),
    ],
)
def test_the_mig_strategy_names_the_instances(strategy, entry, cuts, offered, said):
    node = Node(config(entry, strategy), *cuts)
    assert node.offered == offered
    assert [said in warning for warning in node.warnings] == [True] * bool(said)


def test_single_leaves_a_plans_instances_their_name_and_mps_takes_none():
    planned = Node(config(strategy="single"), SEVEN, SEVEN, spec={1: Counter(SEVEN)})
    assert planned.offered == {"gpu": 7, "mig-1g.10gb": 7}
    mps = Node(config("name: gpu, replicas: 2", "single", "mps"), SEVEN)
    assert (mps.offered, len(mps.warnings)) == ({"gpu": 7}, 1)


FIVE, RENAME = "name: gpu, replicas: 5", "renameByDefault: true"


@pytest.mark.parametrize(
    ("given", "cuts", "product", "count", "replicas", "strategy"),
    [
        (config(), [WHOLE] * 2, A100, "2", "1", "none"),
        (config(FIVE), [WHOLE] * 2, f"{A100}-SHARED", "2", "5", "time-slicing"),
        (config(FIVE, more=RENAME), [WHOLE], A100, "1", "5", "time-slicing"),
        (config(FIVE, section="mps"), [WHOLE], f"{A100}-SHARED", "1", "5", "mps"),
        (config(f"{FIVE}, devices: 1"), [WHOLE] * 2, A100, "2", "5", "time-slicing"),
        (config(), [SEVEN], A100, "1", "0", "none"),
        (config(strategy="single"), [SEVEN] * 2, f"{A100}-MIG-1g.10gb", "14", "1", "none"),
        (config(FIVE, "single"), [SEVEN], f"{A100}-MIG-1g.10gb-SHARED", "7", "5", "time-slicing"),
    ],
)
def test_labels_say_how_the_gpus_are_shared(given, cuts, product, count, replicas, strategy):
    labels = Node(given, *cuts).labels
    shown = [labels[f"gpu.{key}"] for key in ("product", "count", "replicas", "sharing-strategy")]
    assert shown == [product, count, replicas, strategy]


def test_each_profile_has_its_own_labels_under_mixed():
    labels = Node(config("name: mig-3g.40gb, replicas: 2"), ["3g.40gb"] * 2, SEVEN).labels

    assert (labels["mig.strategy"], labels["mig-1g.10gb.count"]) == ("mixed", "7")
    assert {k.removeprefix("mig-3g.40gb."): v for k, v in labels.items() if "3g" in k} == {
        "product": f"{A100}-MIG-3g.40gb-SHARED",
        "count": "2",
        "memory": "9728",
        "slices.gi": "3",
        "slices.ci": "3",
        "replicas": "2",
        "sharing-strategy": "time-slicing",
    }


def test_labels_describe_the_hardware_and_wake_none_of_the_operators_daemons():
    traits = Traits(cuda_version=(12, 8), compute_capability=(7, 5), memory_mib=15360)
    t4 = replace(GPUS[0], model="Tesla-T4", memory_bytes=14910 << 20, mode=Mode.MPS)
    offers = (Offer(count=1, replicas=2, mps=True), Offer(count=1, profile="x/../capable"))
    inventory = Inventory(gpus=(t4,), driver_version="570.86.15", traits=traits, offers=offers)

    assert {k.removeprefix("nvidia.com/"): v for k, v in discovery_labels(inventory).items()} == {
        "gpu.product": "Tesla-T4-SHARED",
        "gpu.count": "1",
        "gpu.memory": "15360",
        "gpu.family": "turing",
        "gpu.compute.major": "7",
        "gpu.compute.minor": "5",
        "gpu.replicas": "2",
        "gpu.sharing-strategy": "mps",
        "cuda.driver-version.full": "570.86.15",
        "cuda.driver-version.major": "570",
        "cuda.driver-version.minor": "86",
        "cuda.driver-version.revision": "15",
        "cuda.driver.major": "570",
        "cuda.driver.minor": "86",
        "cuda.driver.rev": "15",
        "cuda.runtime-version.full": "12.8",
        "cuda.runtime-version.major": "12",
        "cuda.runtime-version.minor": "8",
        "cuda.runtime.major": "12",
        "cuda.runtime.minor": "8",
    }


def test_no_label_guesses_how_another_program_shares():
    sliced = replace(GPUS[0], mode=Mode.TIME_SLICING)
    for inventory in (Inventory(gpus=GPUS, served_by_agent=False), Inventory(gpus=(sliced,))):
        assert "nvidia.com/gpu.replicas" not in discovery_labels(inventory)


def test_a_replica_keeps_its_size_while_its_card_drains():
    node = Node(config("name: nvidia.com/gpu, replicas: 4, devices: [0]"), WHOLE, ["3g.40gb"])
    shares = units.share_units(GPUS[2], {Piece("10gb", 0)})
    sizes = [(GPUS[0].uuid, "", 4), (GPUS[1].uuid, "3g.40gb", 1)]
    as_stored_by_0_2_0 = [replace(it, replicas=1) for it in node.units]
    for some in (node.units, node.units[3:], as_stored_by_0_2_0):
        parts = parts_of([CardState(units=(*some, *shares))])
        assert [(it.card, it.profile, it.replicas) for it in parts] == sizes
