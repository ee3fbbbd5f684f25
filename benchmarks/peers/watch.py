"""What the API server says of every pod, and when it said so."""

import http.client
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from gpuslice.kube.api import Json
from gpuslice.sim.cluster import AdminError, ControlPlane


class PodWatch:
    """By name, which a run never repeats. Each pod's three events also go to `react`."""

    def __init__(self, plane: ControlPlane, react: Callable[[str, Json], None]) -> None:
        self.bound_at: dict[str, float] = {}
        self.refused: set[str] = set()
        self.gone: set[str] = set()
        # When a pod last came, was bound or went.
        self.changed_at = time.monotonic()
        self.failure: Exception | None = None
        self._plane, self._react = plane, react
        self._workers = ThreadPoolExecutor(8)
        threading.Thread(target=self._guarded, args=(self._follow,), daemon=True).start()

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        try:
            action(*arguments)
        except AdminError as error:
            if error.status != http.HTTPStatus.NOT_FOUND:
                self.failure = error
        except Exception as error:  # Whoever waits for the pods raises it.
            self.failure = error

    def _follow(self) -> None:
        context, version = ssl.create_default_context(cafile=self._plane.ca_file), "0"
        headers = {"Authorization": f"Bearer {self._plane._token}"}
        while True:  # The server ends a watch that falls behind.
            connection = http.client.HTTPSConnection("127.0.0.1", self._plane.port, context=context)
            path = f"/api/v1/pods?watch=true&resourceVersion={version}"
            connection.request("GET", path, headers=headers)
            with suppress(http.client.IncompleteRead):
                for line in connection.getresponse():
                    event = msgspec.json.decode(line)
                    if event["type"] == "ERROR":
                        raise ConnectionError(event["object"]["message"])
                    version = event["object"]["metadata"]["resourceVersion"]
                    self._note(event["type"], event["object"])

    def _note(self, event: str, pod: Json) -> None:
        name, now = pod["metadata"]["name"], time.monotonic()
        if event == "DELETED":
            self.gone.add(name)
        elif event == "MODIFIED" and pod["spec"].get("nodeName") and name not in self.bound_at:
            event, self.bound_at[name] = "BOUND", now
        elif any(it.get("reason") == "Unschedulable" for it in pod["status"].get("conditions", ())):
            self.refused.add(name)
        if event != "MODIFIED":
            self.changed_at = now
            self._workers.submit(self._guarded, self._react, event, pod)
