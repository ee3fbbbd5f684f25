"""Kubeconfigs for the tests' cluster, and who kubectl and we each are with one."""

import asyncio
import json
import os

import yaml

from gpuslice.kube.api import connect

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


def document(cluster, user, name="c", **context):
    return {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    }


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    return path


def parts_of(plane):
    """The cluster and the user of the administrator's kubeconfig."""
    config = yaml.safe_load(plane.kubeconfig.read_text())
    return config["clusters"][0]["cluster"], config["users"][0]["user"]


async def kubectl(binaries, *arguments, stdin=b""):
    """Its output, or None if it fails."""
    process = await asyncio.create_subprocess_exec(
        binaries / "kubectl",
        *arguments,
        env=os.environ | {"KUBERC": "off"},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    output, _ = await process.communicate(stdin)
    return None if process.returncode else json.loads(output)


async def whoami(api):
    return json.loads(await api.request("POST", REVIEWS, _REVIEW))["status"]["userInfo"]


async def same_user_as_kubectl(plane, path):
    flags = f"--kubeconfig={path}", "create", "--raw", REVIEWS, "-f", "-"
    theirs = await kubectl(plane.binaries, *flags, stdin=json.dumps(_REVIEW).encode())
    async with connect(path) as api:
        ours = await whoami(api)
    assert ours == theirs["status"]["userInfo"]
    return ours
