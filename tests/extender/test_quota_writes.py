"""What a thousand quotas cost the extender and the API server."""

import asyncio
import json
from unittest.mock import AsyncMock, Mock

from gpuslice.domain import names
from gpuslice.kube.elastic_quotas import KOORDINATOR, QuotaObject
from gpuslice.kube.salvage import decode_object
from gpuslice.scheduling.rehearsal import Rehearsal
from gpuslice_extender.quotas import WRITES, Quotas

TEAMS = 1_000


def test_a_list_is_resolved_once_a_status_never_and_each_quota_gets_its_turn():
    api, scheduler = AsyncMock(), Rehearsal()
    scheduler.quotas_changed = resolved = Mock(wraps=scheduler.quotas_changed)
    quotas = Quotas(api, scheduler, Mock())
    quotas._watch.wait_until_synced = AsyncMock()

    def deliver(index, used):
        metadata = {"name": f"t{index}", "namespace": "x", "uid": str(index)}
        quota = {"metadata": metadata, "spec": {"max": {names.GPU: 100}}, "status": {"used": used}}
        quotas._watch._changed(KOORDINATOR, decode_object(json.dumps(quota).encode(), QuotaObject))

    async def run():
        for index in range(TEAMS):
            deliver(index, {})
        following = asyncio.create_task(quotas._follow())
        await quotas.applied.wait()
        written = []
        for _ in range(TEAMS // WRITES):
            api.patch.reset_mock()
            await quotas._write_some()
            written.append({call.args[1] for call in api.patch.call_args_list})
        deliver(0, {names.GPU: "0"})
        following.cancel()
        return written

    written = asyncio.run(run())
    assert {len(it) for it in written} == {WRITES} and len(set().union(*written)) == TEAMS
    assert resolved.call_count == 1 and not quotas._changed.is_set()
