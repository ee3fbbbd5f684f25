"""The waiting pods and gangs, explained a few at a time.

One explanation takes a good part of a second in a large cluster. So the names are posted first,
and each keeps its last explanation until its turn comes again.
"""

import asyncio
import time
from collections.abc import Callable, Hashable

from gpuslice.kube.api import Api
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import Explanation
from gpuslice.reports.explain.line import in_line, kind_of, waiting_in
from gpuslice.reports.explain.subjects import explain_unbound
from gpuslice.ui.views import Waiting, waiter_view

MOST_LISTED = 2_000
MOST_EXPLAINED = 100
# Long enough for a request to be answered.
_PAUSE_SECONDS = 0.02


class Line:
    def __init__(self, post: Callable[[Waiting], None]) -> None:
        self._post = post
        self._changes = 0
        # By gang or UID: the explanation, and the count of changes when it was made.
        self._told: dict[str, tuple[Explanation, int]] = {}

    def cluster_changed(self) -> None:
        self._changes += 1

    async def explain_for(self, api: Api, seconds: float) -> bool:
        """List the cluster, and renew the oldest explanations. Returns whether any is left."""
        changes, dry_run = self._changes, await DryRun.read(api)
        line = list(in_line(dry_run, waiting_in(dry_run)))
        listed = {gang or pods[0].metadata.uid: (gang, pods) for gang, pods in line[:MOST_LISTED]}
        urgent = list(listed)[:MOST_EXPLAINED]
        self._told = {key: self._told[key] for key in urgent if key in self._told}

        def post() -> None:
            told = {key: it[0] for key, it in self._told.items()}
            entries = [waiter_view(*it, told.get(key)) for key, it in listed.items()]
            self._post(Waiting(total=len(line), explained=len(urgent), entries=entries))

        made_at = {key: self._told[key][1] if key in self._told else -1 for key in urgent}
        due = sorted((key for key in urgent if made_at[key] < changes), key=made_at.__getitem__)
        alike: dict[Hashable, Explanation] = {}
        deadline = time.monotonic() + seconds
        for key in due:
            gang, (first, *_) = listed[key]
            if (kind := gang or kind_of(dry_run, first)) not in alike:
                if alike and time.monotonic() > deadline:
                    continue
                post()
                await asyncio.sleep(_PAUSE_SECONDS)
                with dry_run.what_if():
                    alike[kind] = await explain_unbound(api, dry_run, first)
            self._told[key] = alike[kind], changes
        post()
        return any(key not in self._told or self._told[key][1] < changes for key in due)
