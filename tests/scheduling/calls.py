"""What kube-scheduler and the watch would do, in one call each."""

from gpuslice.scheduling.actions import Wake
from gpuslice.scheduling.promise import State


def run(scheduler, pod, *nodes, now=0):
    """Filter, bind, and see it bound. Returns its node."""
    (node,) = scheduler.filter(pod, nodes, now, pick=True).nodes
    scheduler.bind(pod, node, now)
    footprint = scheduler.view.promise(pod.uid).footprint
    scheduler.pod_bound(pod.uid, footprint, priority=pod.priority)
    return node


def wait(scheduler, *pods, now=0):
    """kube-scheduler found the nodes' totals short, and so never called us."""
    for pod in pods:
        scheduler.pod_pending(pod, True, now)


def woken(scheduler, now):
    return [action.pod.uid for action in scheduler.tick(now) if isinstance(action, Wake)]


def nominated(scheduler):
    return {uid: it.node for uid, it in scheduler.view.promises(State.NOMINATED).items()}
