"""Node and pod lists with the columns of Alibaba's openb trace."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

from msgspec.structs import replace

from gpuslice.domain.demand import CardFilter, parse_card_filter
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE
from gpuslice.domain.names import INCLUDE_MODELS
from gpuslice.domain.quantity import MI
from gpuslice.domain.request import RequestError
from gpuslice.formats.csv_table import Row, read_rows
from gpuslice.sim.workload.trace import Trace, TraceNode, TracePod

MAX_NODES = 20_000
POD_COLUMNS = ("num_gpu", "cpu_milli", "memory_mib")
OPTIONAL_POD_COLUMNS = ("name", "gpu_milli", "gpu_memory_milli", "gpu_spec")
_MAX_CPU_MILLIS = 10**8
_MAX_MIB = 10**9


def read_trace(nodes_path: Path, pods_path: Path) -> Trace:
    nodes = read_nodes(nodes_path)
    return Trace(nodes, pods_for(nodes, read_pods(pods_path), pods_path))


def pods_for(nodes: Sequence[TraceNode], pods: Sequence[TracePod], path: Path) -> list[TracePod]:
    """Let a pod accept each model that its list names, by the rule for a pod's annotation."""
    if not any(pod.gpus for pod in pods):
        raise UserError(f"{path}, column num_gpu: no pod asks for a GPU")
    present = {node.model for node in nodes}

    @cache
    def accepted(models: frozenset[str]) -> frozenset[str]:
        return models.union(filter(CardFilter(include_models=models).accepts_model, present))

    return [replace(pod, models=accepted(pod.models)) if pod.models else pod for pod in pods]


def read_nodes(path: Path) -> list[TraceNode]:
    nodes: list[TraceNode] = []
    for row in read_rows(path, ("gpu", "cpu_milli", "memory_mib"), ("sn", "model")):
        if len(nodes) == MAX_NODES:
            raise UserError(f"{path} lists more than {MAX_NODES} nodes, which is the limit")
        node = TraceNode(
            name=row.text("sn"),
            cpu_millis=row.number("cpu_milli", _MAX_CPU_MILLIS),
            ram_bytes=row.number("memory_mib", _MAX_MIB) * MI,
            gpus=row.number("gpu", MAX_GPUS_PER_NODE),
            model=row.text("model").upper(),
        )
        for column, amount in (("cpu_milli", node.cpu_millis), ("memory_mib", node.ram_bytes)):
            if not amount:
                raise row.error(column, "a node with 0 can run nothing")
        nodes.append(node)
    if not any(node.gpus for node in nodes):
        raise UserError(f"{path}, column gpu: no node has a GPU")
    return nodes


def read_pods(path: Path) -> list[TracePod]:
    return [pod_in(row) for row in read_rows(path, POD_COLUMNS, OPTIONAL_POD_COLUMNS)]


def pod_in(row: Row) -> TracePod:
    gpus = row.number("num_gpu", MAX_GPUS_PER_NODE)
    # Without the column every pod takes whole cards, but one empty cell is more likely a slip.
    unstated = 0 if not gpus else None if "gpu_milli" in row.cells else 1000
    core = row.number("gpu_milli", 1000, unstated)
    memory = row.number("gpu_memory_milli", 1000, core)
    if gpus and not memory:
        column = "gpu_memory_milli" if core else "gpu_milli"
        raise row.error(column, "a pod with a GPU needs from 1 to 1000 of it")
    if not gpus and (core or memory):
        raise row.error("num_gpu", "it is 0, yet the pod asks for a share of a GPU")
    try:
        models = _models(row.text("gpu_spec"))
    except RequestError:
        raise row.error("gpu_spec", "this is not a list of models such as A100|T4") from None
    return TracePod(
        cpu_millis=row.number("cpu_milli", _MAX_CPU_MILLIS),
        ram_bytes=row.number("memory_mib", _MAX_MIB) * MI,
        gpus=gpus,
        # Requests are whole percents.
        core=-(-core // 10),
        memory=-(-memory // 10),
        models=models,
    )


@lru_cache(maxsize=1024)
def _models(text: str) -> frozenset[str]:
    cards = parse_card_filter({INCLUDE_MODELS: text.replace("|", ",")})
    return frozenset(model.upper() for model in cards.include_models)
