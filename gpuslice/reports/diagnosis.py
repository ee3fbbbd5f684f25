"""All of `doctor`'s checks, in the order in which they are reported."""

from gpuslice.kube.api import Api
from gpuslice.reports import cluster_checks as cluster
from gpuslice.reports import node_checks as nodes
from gpuslice.reports.findings import Check
from gpuslice.reports.probe import ProbeOptions, run_probes
from gpuslice.reports.snapshot import read_snapshot


async def diagnose(api: Api, namespace: str | None, probe: ProbeOptions | None) -> list[Check]:
    """`namespace` takes the dry run that tries the webhook, and the probe pods."""
    crd = Check(
        name="crd", subject="the Device resource is served", findings=await cluster.check_crd(api)
    )
    if crd.findings:
        return [crd]
    snapshot = await read_snapshot(api)
    certificate = await cluster.if_permitted(cluster.check_certificate(api))
    webhook = await cluster.check_webhook(api, namespace or api.namespace)
    scheduler = await cluster.if_permitted(cluster.check_scheduler(api, snapshot))
    hand_over = await cluster.check_hand_over(api, snapshot)
    found = {
        ("certificate", "the API server can trust the webhook"): certificate,
        ("webhook", "a trial GPU pod is put in normal form"): webhook,
        ("scheduler", "pods get their turn"): scheduler,
        ("agents", "each GPU node is published and served"): nodes.check_agents(snapshot),
        ("handover", "each node can attach its cards"): hand_over,
        ("cards", "each card is healthy"): nodes.check_cards(snapshot),
        ("rivals", "no other plugin sells the cards"): nodes.check_rivals(snapshot),
        ("totals", "node resources match the Devices"): nodes.check_totals(snapshot),
        ("allocations", "no card is oversold"): nodes.check_allocations(snapshot),
        ("audit", "kubelets and processes match the allocations"): nodes.check_audits(snapshot),
    }
    checks = [Check(name=n, subject=s, findings=list(each)) for (n, s), each in found.items()]
    return [crd, *checks, *(await run_probes(api, snapshot, namespace, probe) if probe else ())]
