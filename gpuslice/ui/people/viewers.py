"""Which board a request is shown: the cluster's, one namespace's, or none."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from fastapi import Request
from msgspec.structs import replace

from gpuslice.domain.errors import UserError
from gpuslice.domain.text import is_name
from gpuslice.kube.api import Api
from gpuslice.kube.resources import DEVICES, NODES, PODS
from gpuslice.reports.base import Report
from gpuslice.ui.board import Board, Topic
from gpuslice.ui.namespace import NamespaceBoards, is_forbidden
from gpuslice.ui.views import Cluster, Waiter

_RETRY_SECONDS = 2

# Given a pod's namespace and name. None if it does not wait, or is not the viewer's to see.
Explain = Callable[[str, str], Awaitable[Waiter | None]]


class Viewer(Report, kw_only=True):
    # A server that is started again may show another cluster.
    run: str
    # Empty where nobody signs in.
    name: str = ""
    can_sign_out: bool = False
    # Empty for the whole cluster.
    namespace: str = ""
    # Those that they may choose from.
    namespaces: list[str] = []
    # Why they are shown nothing.
    refusal: str = ""
    sees_evictions: bool = True


async def explain_nothing(namespace: str, name: str) -> None:
    return None


@dataclass(frozen=True)
class View:
    viewer: Viewer
    board: Board
    explain: Explain = explain_nothing
    instead: Mapping[Topic, object] = field(default_factory=dict)


class Viewers(Protocol):
    async def view_for(self, request: Request, namespace: str) -> View:
        """`namespace` is the one that the request asks for, if any."""


def new_run() -> str:
    return secrets.token_hex(8)


def refused(viewer: Viewer, cluster: str, why: str) -> View:
    board = Board()
    board.post("cluster", Cluster(name=cluster))
    return View(replace(viewer, namespace="", refusal=why), board)


def not_a_name(namespace: str) -> str:
    return "" if is_name(namespace) else f"{namespace[:80]!r} is not the name of a namespace"


class AsTheKubeconfig:
    """Whoever has the address or the password sees what the kubeconfig's user may."""

    def __init__(self, board: Board, explain: Explain = explain_nothing) -> None:
        self._whole = View(Viewer(run=new_run()), board, explain)
        self._boards: NamespaceBoards | None = None
        self._cluster = self._default = ""

    def narrow(self, api: Api, cluster: str, namespace: str) -> None:
        """From now on, to one namespace at a time, and first to this one."""
        self._boards = NamespaceBoards(api, cluster, on_demand=False)
        self._cluster, self._default = cluster, namespace

    async def view_for(self, request: Request, namespace: str) -> View:
        if self._boards is None:
            return self._whole
        viewer = replace(self._whole.viewer, namespace=(namespace := namespace or self._default))
        if why := not_a_name(namespace):
            return refused(viewer, self._cluster, why)
        if board := await self._boards.board_of(namespace):
            return View(viewer, board)
        why = f"you may read neither the whole cluster nor the pods of namespace {namespace}"
        return refused(viewer, self._cluster, why)


async def may_read_the_cluster(api: Api, board: Board, cluster: str) -> bool:
    """It tries until the API server says, and meanwhile posts why it has not."""
    board.post("cluster", Cluster(name=cluster))
    while True:
        try:
            for resource in (NODES, PODS, DEVICES):
                await api.request("GET", resource.path(), query={"limit": "1"})
        except UserError as error:
            if is_forbidden(error):
                return False
            if resource is not DEVICES:  # That may be for lack of the CRD, as the observer tells.
                board.post("cluster", Cluster(name=cluster, problem=str(error)))
                await asyncio.sleep(_RETRY_SECONDS)
                continue
        return True
