"""Connections to Unix sockets."""

from pathlib import Path

import grpc


def dial(socket: Path) -> grpc.aio.Channel:
    """A channel for a few calls. A kept one would sit out a backoff after a kubelet restart."""
    options = [
        # By default the path is sent as the authority, which some servers reject.
        ("grpc.default_authority", "localhost"),
        ("grpc.use_local_subchannel_pool", 1),
        # The kubelet lists each replica that a pod holds, which can pass the default 4 MiB.
        ("grpc.max_receive_message_length", 64 << 20),
    ]
    return grpc.aio.insecure_channel(f"unix:{socket}", options)
