"""All of `doctor`'s checks, in the order in which they are reported."""

from gpuslice.kube.api import Api
from gpuslice.reports.doctor import cluster_checks as cluster
from gpuslice.reports.doctor import node_checks as nodes
from gpuslice.reports.doctor.autoscaler_checks import check_autoscalers
from gpuslice.reports.doctor.dra_checks import check_dra
from gpuslice.reports.doctor.findings import Check
from gpuslice.reports.doctor.gang_checks import check_gangs
from gpuslice.reports.doctor.hiding_checks import check_hiding
from gpuslice.reports.doctor.idle_checks import check_idle_timeouts
from gpuslice.reports.doctor.kueue_checks import check_kueue
from gpuslice.reports.doctor.limit_checks import check_limits
from gpuslice.reports.doctor.probe import ProbeOptions, run_probes
from gpuslice.reports.doctor.quota_checks import check_quotas
from gpuslice.reports.opt_in import check_requests
from gpuslice.reports.snapshot import read_gangs, read_snapshot
from gpuslice_extender.webhook.installed import installed_rules


async def diagnose(api: Api, namespace: str | None, probe: ProbeOptions | None) -> list[Check]:
    """`namespace` takes the dry run that tries the webhook, and the probe pods."""
    crd = Check(
        name="crd", subject="The Device CRD is installed.", findings=await cluster.check_crd(api)
    )
    if crd.findings:
        return [crd]
    snapshot = await read_snapshot(api)
    await read_gangs(api, snapshot)
    certificate = await cluster.if_permitted(cluster.check_certificate(api))
    webhook = await cluster.check_webhook(api, namespace or api.namespace)
    scheduler = await cluster.if_permitted(cluster.check_scheduler(api, snapshot))
    hand_over = await cluster.check_hand_over(api, snapshot)
    hiding = await cluster.if_permitted(check_hiding(api, snapshot, namespace or api.namespace))
    rivals = [*nodes.check_rivals(snapshot), *await check_dra(api, snapshot)]
    scales = (await installed_rules(api)).autoscaler
    agents = nodes.check_agents(snapshot, may_be_empty=scales)
    quotas = check_quotas(snapshot, may_grow=scales)
    kueue = await check_kueue(api, snapshot)
    found = {
        ("certificate", "The webhook's CA bundle has a valid certificate."): certificate,
        ("webhook", "The webhook answered for a GPU pod sent as a dry run."): webhook,
        ("scheduler", "No Lease is stale, and no pod is stuck in the scheduler."): scheduler,
        ("agents", "No Device is missing or unreadable, and no node or agent is down."): agents,
        ("handover", "No node reports a card that it cannot attach."): hand_over,
        ("hiding", "No pod that asks for no GPU is left in sight of the cards."): hiding,
        ("cards", "No card is unhealthy or cordoned."): nodes.check_cards(snapshot),
        ("rivals", "No other device plugin or DRA driver offers the same cards."): rivals,
        ("totals", "No node's GPU resources differ from its Device."): nodes.check_totals(snapshot),
        (
            "allocations",
            "No card is oversold, and no allocation is unreadable.",
        ): nodes.check_allocations(snapshot),
        ("grants", "No agent reports a container over its memory grant."): nodes.check_grants(
            snapshot
        ),
        ("audit", "No agent reports a problem on its node."): nodes.check_audits(snapshot),
        ("requests", "No pod waits for nvidia.com/gpu beside idle cards."): check_requests(
            snapshot
        ),
        ("gangs", "No gang holds cards below its minimum."): check_gangs(snapshot),
        ("quotas", "No quota is malformed or overruled, and the mins fit."): quotas,
        ("kueue", "No workload waits in Kueue for a GPU resource that its queue lacks."): kueue,
    }
    checks = [Check(name=n, subject=s, findings=list(each)) for (n, s), each in found.items()]
    checks.append(check_limits(snapshot))
    checks += await check_idle_timeouts(api, snapshot)
    checks.append(await check_autoscalers(api, snapshot, enabled=scales))
    return [crd, *checks, *(await run_probes(api, snapshot, namespace, probe) if probe else ())]
