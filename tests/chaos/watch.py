"""Follow every version of one kind of object, through restarts of the API server."""

import contextlib
import json
import ssl
import threading
import time

import httpx
import yaml


class Watch:
    def __init__(self, plane, path, on_list, on_change, **query):
        self.lists = 0
        self._path, self._query = path, query
        self._on_list, self._on_change = on_list, on_change
        token = yaml.safe_load(plane.kubeconfig.read_text())["users"][0]["user"]["token"]
        self._client = httpx.Client(
            base_url=plane.url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=plane.ca_file),
            trust_env=False,
            timeout=None,
        )
        self._running = True
        self.thread = threading.Thread(target=self._follow, daemon=True)
        self.thread.start()

    def close(self):
        self._running = False

    def _follow(self):
        while self._running:
            with contextlib.suppress(httpx.HTTPError):
                listing = self._client.get(self._path, params=self._query).raise_for_status().json()
                self._on_list()
                for each in listing["items"]:
                    self._on_change("ADDED", each)
                self.lists += 1
                since = {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
                with self._client.stream("GET", self._path, params=self._query | since) as watch:
                    for line in watch.raise_for_status().iter_lines():
                        event = json.loads(line)
                        if event["type"] == "ERROR" or not self._running:
                            break
                        self._on_change(event["type"], event["object"])
            time.sleep(0.2)
