"""Pods that wait for another scheduler. Only that one can say where they will go."""

from contextlib import suppress

from gpuslice.domain import names
from gpuslice.domain.request import RequestError
from gpuslice.kube.api import Api
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import demand_of
from gpuslice.reports.explain.explanation import Explanation, Verdict
from gpuslice_extender.webhook.installed import installed_rules
from gpuslice_extender.webhook.mutation import DEFAULT_SCHEDULER
from gpuslice_extender.webhook.peers import KAI, KAI_SCHEDULERS, Peers


def other_scheduler(pod: Pod) -> str:
    name = pod.spec.scheduler_name
    return "" if name in (DEFAULT_SCHEDULER, names.SCHEDULER_NAME) else name


async def waits_for_another(api: Api, subject: str, pod: Pod) -> Explanation | None:
    if pod.spec.node_name or not (scheduler := other_scheduler(pod)):
        return None
    if await _may_have_our_extender(api, pod):
        return None
    tried = pod.unschedulable
    advice = [f"That scheduler last said: {tried.message}" if tried else "It has not been tried."]
    if scheduler not in KAI_SCHEDULERS:
        advice.append(f"If no such scheduler runs, create it again for {names.SCHEDULER_NAME}.")
    elif sign := await Peers(api).sign_of(KAI):
        advice.append(f"gpuslice leaves such pods alone, as {sign}.")
    else:
        advice.append(
            "That scheduler is not installed. Create the pod again, and gpuslice takes it over. "
            "It was made before gpuslice did so, or while the webhook was down."
        )
    summary = f"waits for the scheduler {scheduler}"
    return Explanation(
        subject=subject, verdict=Verdict.DOES_NOT_FIT, summary=summary, advice=advice
    )


async def _may_have_our_extender(api: Api, pod: Pod) -> bool:
    """Of its scheduler. One that has it is alive, and is sent slices by the webhook."""
    with suppress(RequestError):
        if pod.unschedulable and demand_of(pod).containers:
            left = (await installed_rules(api)).leave_schedulers
            return pod.spec.scheduler_name not in (*left, *KAI_SCHEDULERS)
    return False
