"""What an autoscaler has been asked for a waiting pod, and what it has answered."""

from collections.abc import Iterable

from gpuslice.domain import names
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.autoscalers import NEVER, SCALE_UP_DELAY, is_stand_in, owner_label
from gpuslice.kube.informer import field_equals, list_all
from gpuslice.kube.objects import KubeObject, Metadata, Pod
from gpuslice.kube.resources import EVENTS

# cluster-autoscaler's, Karpenter's, and our own.
REFUSALS = ("NotTriggerScaleUp", "FailedScheduling", "StandInFailed")
_ANSWERS = ("TriggeredScaleUp", "Nominated", *REFUSALS)


class Event(KubeObject):
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None


async def last_event(api: Api, pod: Metadata, reasons: Iterable[str] = _ANSWERS) -> Event | None:
    try:
        selector = field_equals("involvedObject.uid", pod.uid)
        events = await list_all(api, EVENTS, Event, pod.namespace, selector)
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    wanted = [it for it in events if it.reason in reasons]
    return max(wanted, key=lambda it: it.last_timestamp or "", default=None)


async def autoscaler_advice(api: Api, pod: Pod, pods: Iterable[Pod]) -> list[str]:
    """For a pod that has no room. `pods` are those of the cluster."""
    if pod.metadata.annotations.get(SCALE_UP_DELAY) != NEVER:
        return []
    label = owner_label(pod.metadata)
    ours = [it for it in pods if it.metadata.labels.get(names.STANDS_FOR) == label]
    newest = max(
        (it.metadata for it in ours if is_stand_in(it)),
        key=lambda it: (it.creation_timestamp or "", it.name),
        default=None,
    )
    if newest:
        whose = "it or its replicas" if pod.metadata.owner_references else "it"
        event = await last_event(api, newest)
        answer = f"The autoscaler last said: {event.message}" if event else "It has no answer yet."
        return [f"The stand-in {newest.key} asks the autoscaler for a node for {whose}. {answer}"]
    if failure := await last_event(api, pod.metadata, ["StandInFailed"]):
        return [f"The extender last said: {failure.message}"]
    return [
        "The autoscaler is not asked for a node for it. That is so while a node is starting for "
        "it, while its team's max or its gang holds it back, and if no new node could suit it."
    ]
