"""Node and pod lists, as people save them."""

from pathlib import Path

import pytest

from gpuslice.domain.errors import UserError
from gpuslice.domain.quantity import MI
from gpuslice.formats import csv_table
from gpuslice.sim.fill.comparison import simulate_policy
from gpuslice.sim.workload.csv_trace import read_nodes, read_pods, read_trace
from gpuslice.sim.workload.trace import TraceNode, TracePod

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
PODS = HEADER + "a,6000,12288,1,460,T4|P100\nb,500,1024,0,0,\n"
EXPECTED = [
    TracePod(
        cpu_millis=6000,
        ram_bytes=12288 * MI,
        gpus=1,
        core=46,
        memory=46,
        models=frozenset({"T4", "P100"}),
    ),
    TracePod(cpu_millis=500, ram_bytes=1024 * MI),
]


def saved(tmp_path: Path, content: str | bytes, name: str = "list.csv") -> Path:
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


FORMS = {
    "plain": PODS,
    "bom": PODS.encode("utf-8-sig"),
    "utf-16 with tabs": PODS.replace(",", "\t").encode("utf-16"),
    "windows-1252": PODS.replace("\na,", "\né,").encode("cp1252"),
    "windows-1252 spaces": PODS.replace("12288", "12\xa0288").encode("cp1252"),
    "bars, and commas in the header": PODS.replace("T4|P100", '"T4|P100"')
    .replace(",", "|")
    .replace("name", "name, or id"),
    "notes with other separators": "# a, b\n" * 8 + PODS.replace(",", "\t"),
    "crlf": PODS.replace("\n", "\r\n"),
    "cr": PODS.replace("\n", "\r"),
    "semicolons": "sep=;\n" + PODS.replace(",", ";").replace("6000", "6000,00"),
    "header case": PODS.replace(HEADER, "Name,CPU Milli,Memory (MiB),NUM_GPU,gpuMilli,GPU-Spec\n"),
    "blank rows": "\n" + PODS.replace("\n", "\n\n,,,,,\n"),
    "title": 'Pods, "March" export\n\n' + PODS,
    "padding": PODS.replace(",", " , ").replace("T4|", "t4 | "),
    "spreadsheet numbers": PODS.replace("6000", "6E+03").replace("12288", '"12,288"'),
    "floats": PODS.replace("460", "460.0"),
    "joined files": PODS.replace("\nb,", "\n" + HEADER + "b,"),
    "pods named as totals": PODS.replace("\na,", "\ntotal,").replace("\nb,", "\nsum,"),
    "models in a list with commas": PODS.replace("T4|P100", '"T4, P100"'),
    "short last row": PODS.removesuffix(",\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(tmp_path: Path, form: str) -> None:
    assert read_pods(saved(tmp_path, FORMS[form])) == EXPECTED


def test_optional_columns_may_be_missing(tmp_path: Path) -> None:
    pods = read_pods(saved(tmp_path, "num_gpu,memory_mib,cpu_milli\n2,1,5\n"))
    assert pods == [TracePod(cpu_millis=5, ram_bytes=MI, gpus=2, core=100, memory=100)]
    nodes = read_nodes(saved(tmp_path, "gpu,memory_mib,cpu_milli\n2,1,5\n"))
    assert nodes == [TraceNode(name="", cpu_millis=5, ram_bytes=MI, gpus=2)]


def test_shares_can_differ_and_round_up_to_percents(tmp_path: Path) -> None:
    text = "cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_memory_milli\n1,1,1,125,700\n1,1,1,0,10\n"
    pods = read_pods(saved(tmp_path, text))
    assert [(pod.core, pod.memory) for pod in pods] == [(13, 70), (0, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PODS.replace("460", "half"), "row 2, column gpu_milli: 'half' is not a whole number"),
        (PODS.replace("460", "0.46"), "row 2, column gpu_milli: '0.46' is not a whole number"),
        (PODS.replace("460", "1e99"), "row 2, column gpu_milli: 1e99 is not between 0 and 1000"),
        (PODS.replace("460", "0"), "row 2, column gpu_milli: a pod with a GPU needs"),
        (PODS.replace("460", ""), "row 2, column gpu_milli: the cell is empty"),
        (PODS.replace("6000", "6.000"), "row 2, column cpu_milli: '6.000' could be 6000 or"),
        ("Title\n\n" + PODS.replace("500", "-5"), "row 5, column cpu_milli: -5 is not between"),
        (PODS.replace("0,0,", "0,300,"), "row 3, column num_gpu: it is 0, yet"),
        (PODS.replace("T4|", "T4,"), "row 2, column 7: the header has only 6 columns"),
        (PODS.replace("num_gpu", "gpus"), "row 1, column num_gpu: the header lacks"),
        (PODS.replace("name", "num_gpu"), "row 1, column num_gpu: the header names it twice"),
        (PODS.replace("\na,", '\n"a,'), "row 2: unexpected end of data"),
        (PODS + "Total,6500,13312,1,460,\n", "row 4, column name: this is a row of totals"),
        (PODS + "sum,6500,13312,1,460,\n", "row 4, column name: this is a row of totals"),
        (PODS.replace("T4|P100", "-"), "row 2, column gpu_spec: this is not a list of models"),
        ("", "found no header"),
        (b"PK\3\4\0\0", "is not a text file"),
    ],
    ids=range(17),
)
def test_errors_name_the_file_row_and_column(
    tmp_path: Path, content: str | bytes, message: str
) -> None:
    with pytest.raises(UserError, match=rf"list\.csv.*{message}"):
        read_pods(saved(tmp_path, content))


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILE_BYTES", 50), ("MAX_ROWS", 1)])
def test_size_is_limited(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, limit: str, value: int
) -> None:
    monkeypatch.setattr(csv_table, limit, value)
    with pytest.raises(UserError, match="which is the limit"):
        read_pods(saved(tmp_path, PODS))


@pytest.mark.parametrize(
    ("node", "pods", "message"),
    [("0,1,1", PODS, "no node has a GPU"), ("1,1,1", HEADER, "no pod asks for a GPU")],
    ids=["nodes", "pods"],
)
def test_a_trace_needs_gpus(tmp_path: Path, node: str, pods: str, message: str) -> None:
    nodes = saved(tmp_path, f"gpu,cpu_milli,memory_mib\n{node}\n", "nodes.csv")
    with pytest.raises(UserError, match=message):
        read_trace(nodes, saved(tmp_path, pods))


def test_a_twin_of_the_one_row_above_is_no_total(tmp_path: Path) -> None:
    nodes = read_nodes(saved(tmp_path, "sn,gpu,cpu_milli,memory_mib\na,1,1,1\nsum,1,1,1\n"))
    assert [node.name for node in nodes] == ["a", "sum"]


@pytest.mark.parametrize("policy", ["tight", "fgd"])
@pytest.mark.parametrize(
    ("model", "spec", "allocated"),
    [
        ("H100-80GB-HBM3", "H100", 100),
        ("NVIDIA H100 80GB HBM3", "t4|h100-80gb", 100),
        ("H100", "NVIDIA-H100", 100),
        ("H100", "H100-80GB-HBM3", 0),
        ("A100-SXM4-80GB", "A10", 0),
        ("V100M16", "V100", 0),
    ],
)
def test_models_match_by_whole_words_as_a_pods_do(
    tmp_path: Path, policy: str, model: str, spec: str, allocated: int
) -> None:
    nodes = saved(tmp_path, f"gpu,cpu_milli,memory_mib,model\n2,9,9,{model}\n", "nodes.csv")
    trace = read_trace(nodes, saved(tmp_path, f"{HEADER}a,1,1,1,1000,{spec}\n"))
    assert simulate_policy(trace, policy, load=1.0, seeds=[1]).gpu_allocation_percent == allocated
