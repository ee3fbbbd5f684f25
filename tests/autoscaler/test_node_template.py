import pytest
import yaml
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Mode
from gpuslice.domain.quantity import parse_quantity
from gpuslice_nodeagent.hardware.simulated import SimulatedBackend
from tests.autoscaler.simulation import tags_of
from tests.stack import cards
from tests.support.wait import eventually


def printed(gpuslice, provider, *arguments):
    result = gpuslice("node-template", *arguments, "--for", provider)
    assert result.code == 0, result.err
    assert names.STARTUP_TAINT in result.out
    return result.out


def pool_part(text):
    """The piece of a NodePool in the overlay's comment."""
    comment = text[text.index("# spec:") : text.index("apiVersion")]
    return yaml.safe_load("\n".join(line[2:] for line in comment.splitlines()))["spec"]["template"]


def test_each_provider_gets_the_same_node_in_its_own_spelling(gpuslice):
    resources, labels = tags_of("h100:8", "resources"), tags_of("h100:8", "label")
    assert resources[names.GPU] == resources[names.GPU_SHARED] == "800"
    assert (labels[names.CARD_COUNT_LABEL], labels[names.CARD_MEMORY_LABEL]) == ("8", "81559")

    aws = yaml.safe_load(printed(gpuslice, "AWS", " H100 : 8"))
    azure = yaml.safe_load(printed(gpuslice, "azure", "h100:8"))
    assert {key.replace("_", "/"): value for key, value in azure.items()} == aws
    assert not any("/" in key for key in azure)
    assert max(map(len, aws)) <= 128

    variables = yaml.safe_load(printed(gpuslice, "gce", "h100:8"))["AUTOSCALER_ENV_VARS"]
    lists = dict(each.split("=", 1) for each in variables.split(";"))
    read = {name: dict(it.split("=") for it in text.split(",")) for name, text in lists.items()}
    assert read == {"node_labels": labels, "extended_resources": resources}

    text = printed(gpuslice, "karpenter", "h100:8")
    overlay = yaml.safe_load(text)["spec"]
    assert overlay["capacity"] == resources
    assert pool_part(text)["metadata"]["labels"] == labels
    assert pool_part(text)["spec"]["expireAfter"] == "Never"
    assert all([labels[it["key"]]] == it["values"] for it in overlay["requirements"])


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["h100"], 1, "is not MODEL:COUNT"),
        (["h100:0"], 1, "1 to 64 cards"),
        (["\x1b[2Jx:8"], 1, "read another model from a live node"),
        ([], 2, "either MODEL:COUNT"),
        (["h100:8", "--node=a"], 2, "either MODEL:COUNT"),
    ],
)
def test_a_mistake_is_named(gpuslice, arguments, code, said):
    result = gpuslice("node-template", *arguments, "--for=aws")
    assert (result.code, result.out) == (code, "")
    assert said in result.err
    assert "\x1b" not in result.err


def test_a_template_is_what_the_reconciler_puts_on_such_a_node(cluster, gpuslice):
    scan = SimulatedBackend("a", "h100:8").scan()
    for name in ("a", "sick", "cut", "bare"):
        cluster.add_node(name)
    cluster.publish("a", scan.gpus, traits=scan.traits)
    cluster.publish(
        "sick", [replace(scan.gpus[0], healthy=False), *scan.gpus[1:]], traits=scan.traits
    )
    cluster.publish("cut", [replace(it, mode=Mode.MIG) for it in cards("cut", 80)], by_agent=True)
    cluster.start_reconciler()
    node = eventually(
        lambda: (it := cluster.node("a"))["metadata"]["labels"][names.MODEL_LABEL] and it
    )
    for name, amount in tags_of("h100:8", "resources").items():
        assert parse_quantity(node["status"]["allocatable"][name]) == parse_quantity(amount)
    labels = node["metadata"]["labels"] | {names.AGENT_NODE_LABEL: "true"}
    assert tags_of("h100:8", "label").items() <= labels.items()

    by_type = printed(gpuslice, "aws", "h100:8")
    assert (
        printed(gpuslice, "aws", "--node=a") == printed(gpuslice, "aws", "--node=sick") == by_type
    )
    for name, said in (
        ("cut", "no card that is sold in slices"),
        ("bare", "no Device"),
        ("gone", "no node"),
        ("a/b", "not the name"),
    ):
        assert said in gpuslice("node-template", "--node", name, "--for=aws").err
