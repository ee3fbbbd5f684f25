"""A stand-in API server that lists fixed objects, and whose watches tell of no real change.

A real one takes many minutes to be given 100,000 pods, and is not what is being measured.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import msgspec
import yaml

from gpuslice.kube.pods import SUCCEEDED


@contextmanager
def serve_lists(
    objects: Mapping[str, Sequence[msgspec.Raw]], directory: Path, restless: str = ""
) -> Iterator[Path]:
    """Serve `objects` by their path or plural on loopback, and yield a kubeconfig.

    A watch of the plural `restless` reports its first object as changed, five times a second.
    """
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            self.send_response(200)
            self.end_headers()
            plural = url.path.rpartition("/")[2]
            items = objects.get(url.path, objects.get(plural, ()))
            if "watch" in query:
                self._watch(int(query["timeoutSeconds"]), items[0] if plural == restless else None)
                return
            if query.get("fieldSelector") == SUCCEEDED:
                items = ()
            start = int(query.get("continue", 0))
            end = start + int(query.get("limit", len(items)))
            metadata = {"resourceVersion": "1", "continue": str(end) if end < len(items) else ""}
            self.wfile.write(msgspec.json.encode({"metadata": metadata, "items": items[start:end]}))

        def _watch(self, seconds: int, changing: msgspec.Raw | None) -> None:
            if changing is None:
                closing.wait(seconds)
                return
            event = msgspec.json.encode({"type": "MODIFIED", "object": changing}) + b"\n"
            with suppress(ConnectionError):
                while not closing.wait(0.2):
                    self.wfile.write(event)

        def log_message(self, format: str, *args: object) -> None:
            """Requests are not worth logging."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster = {"server": f"http://127.0.0.1:{server.server_port}"}
        config = {
            "clusters": [{"name": "lists", "cluster": cluster}],
            "contexts": [{"name": "lists", "context": {"cluster": "lists"}}],
            "current-context": "lists",
        }
        (directory / "kubeconfig").write_text(yaml.safe_dump(config))
        try:
            yield directory / "kubeconfig"
        finally:
            closing.set()
            server.shutdown()
