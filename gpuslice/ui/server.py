"""The page's parts, put together."""

import ssl
from collections.abc import Callable

from gpuslice.kube.api import Api
from gpuslice.runtime.address import Address
from gpuslice.runtime.http import serve
from gpuslice.runtime.process import run_together
from gpuslice.ui.access import Access
from gpuslice.ui.app import page_app
from gpuslice.ui.board import Board
from gpuslice.ui.evictions import follow_evictions
from gpuslice.ui.observer import Observer
from gpuslice.ui.people.door import Door
from gpuslice.ui.people.rights import Rights
from gpuslice.ui.people.sessions import Sessions
from gpuslice.ui.people.signed_in import AsEachPerson
from gpuslice.ui.people.viewers import AsTheKubeconfig, may_read_the_cluster


async def run_page(
    api: Api,
    access: Access,
    cluster: str,
    namespace: str | None,
    tls: ssl.SSLContext | None,
    announce: Callable[[Address], object],
) -> None:
    """With a `namespace`, the page opens on that, whatever else the kubeconfig may read."""
    board = Board()
    observer, as_the_kubeconfig = Observer(api, board, cluster), None
    if access.sign_in:
        door = Door(rights := Rights(api), Sessions())
        app = page_app(AsEachPerson(api, door, rights, observer, board, cluster), access, door)
    else:
        app = page_app(as_the_kubeconfig := AsTheKubeconfig(board, observer.row_of), access)

    async def follow() -> None:
        if as_the_kubeconfig and (namespace or not await may_read_the_cluster(api, board, cluster)):
            as_the_kubeconfig.narrow(api, cluster, namespace or api.namespace)
        else:
            await run_together(observer.run(), follow_evictions(api, board))

    await run_together(follow(), serve(app, access.listen, tls, announce))
