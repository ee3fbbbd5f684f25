"""Disruption budgets as they would be after evictions that were only imagined."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

from gpuslice.kube.api import Api
from gpuslice.kube.resources import DISRUPTION_BUDGETS, Resource


def with_budgets_spent(api: Api, spent: Counter[str | None]) -> Api:
    """The API server takes each eviction off its budget. `spent` counts them by NAMESPACE/NAME."""
    return cast(Api, _AfterEvictions(api, spent))


class _AfterEvictions:
    def __init__(self, api: Api, spent: Counter[str | None]) -> None:
        self._api = api
        self._spent = spent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)

    async def list_page(
        self, resource: Resource, namespace: str = "", query: Mapping[str, str] | None = None
    ) -> bytes:
        body = await self._api.list_page(resource, namespace, query)
        if resource != DISRUPTION_BUDGETS:
            return body
        page = json.loads(body)
        for budget in page["items"]:
            key, status = "{namespace}/{name}".format_map(budget["metadata"]), budget["status"]
            status["disruptionsAllowed"] = max(0, status["disruptionsAllowed"] - self._spent[key])
        return json.dumps(page).encode()
