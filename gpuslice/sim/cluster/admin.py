"""A small blocking client for setting a cluster up: paths in, dicts out."""

import json
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import urllib3

Object = dict[str, Any]


class AdminError(Exception):
    """The API server refused a request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


class Admin:
    """Calls a loopback API server with one token. Threads may share it."""

    def __init__(self, port: int, ca_file: Path, token: str) -> None:
        # A handshake costs both sides more than most requests do.
        self._pool = urllib3.HTTPSConnectionPool(
            "127.0.0.1",
            port,
            timeout=60,
            maxsize=32,
            retries=False,
            ssl_context=ssl.create_default_context(cafile=ca_file),
        )
        self._token = token

    def get(self, path: str) -> Object:
        return self.request("GET", path)

    def list(self, path: str) -> list[Object]:
        return list(self.get(path)["items"] or ())

    def create(self, path: str, body: Mapping[str, Any]) -> Object:
        """Add `body` to the collection at `path`."""
        return self.request("POST", path, body)

    def patch(self, path: str, body: Mapping[str, Any]) -> Object:
        """Merge `body` into the object at `path`; None removes a key."""
        return self.request("PATCH", path, body, "application/merge-patch+json")

    def apply(self, path: str, body: Mapping[str, Any]) -> Object:
        """Create or update `body` in the collection at `path`, by server-side apply."""
        target = f"{path}/{body['metadata']['name']}?fieldManager=gpuslice-admin&force=true"
        return self.request("PATCH", target, body, "application/apply-patch+yaml")

    def delete(self, path: str, grace_seconds: int | None = 0) -> Object:
        """Delete an object or a whole collection: at once, or with None as kubectl would."""
        options = {"kind": "DeleteOptions", "apiVersion": "v1", "gracePeriodSeconds": grace_seconds}
        return self.request("DELETE", path, options)

    def discard(self, path: str) -> None:
        """Delete an object that somebody else, such as a controller, may have deleted first."""
        try:
            self.delete(path)
        except AdminError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
    ) -> Object:
        """Send any request. A reply that is not JSON comes back as `{"message": text}`."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
        content = None if body is None else json.dumps(body)
        try:
            response = self._pool.urlopen(method, path, content, headers)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(str(error)) from error
        text = response.data.decode(errors="replace")
        is_json = "json" in response.headers.get("Content-Type", "")
        reply: Object = json.loads(text) if is_json else {"message": text}
        if response.status >= 300:
            raise AdminError(response.status, reply.get("message", text))
        return reply
