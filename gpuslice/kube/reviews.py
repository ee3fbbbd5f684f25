"""The API server's word on whose a token is, and on what a user may do."""

from collections.abc import Mapping

import msgspec

from gpuslice.kube.api import Api, Json, KubeError
from gpuslice.kube.resources import Resource

MAX_TOKEN_LENGTH = 16_384

_TOKEN_REVIEWS = Resource("/apis/authentication.k8s.io/v1", "tokenreviews")
_ACCESS_REVIEWS = Resource("/apis/authorization.k8s.io/v1", "subjectaccessreviews")
_OWN_ACCESS_REVIEWS = Resource("/apis/authorization.k8s.io/v1", "selfsubjectaccessreviews")


class User(msgspec.Struct):
    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class Status(msgspec.Struct):
    """Of a TokenReview, a SubjectAccessReview or a TokenRequest."""

    authenticated: bool = False
    user: User = msgspec.field(default_factory=User)
    allowed: bool = False
    token: str = ""


class _Reply(msgspec.Struct):
    status: Status


async def user_of(api: Api, token: str) -> User | None:
    found = await ask(api, _TOKEN_REVIEWS.path(), {"token": token})
    return found.user if found.authenticated else None


async def may(api: Api, user: User | None, right: Mapping[str, str]) -> bool:
    """`right` is a review's resourceAttributes. With no `user`, it is asked of ourselves."""
    spec: Json = {"resourceAttributes": dict(right)}
    if user:
        spec |= {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra}
    return (await ask(api, (_ACCESS_REVIEWS if user else _OWN_ACCESS_REVIEWS).path(), spec)).allowed


async def ask(api: Api, path: str, spec: Json) -> Status:
    reply = await api.request("POST", path, {"spec": spec})
    try:
        return msgspec.json.decode(reply, type=_Reply).status
    except msgspec.DecodeError as error:
        raise KubeError(f"the API server's answer cannot be read: {error}") from None


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
