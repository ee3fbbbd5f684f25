"""The manual's rules, judged from the pods alone. It shares no accounting with the scheduler."""

from collections import Counter
from dataclasses import dataclass
from math import inf

from gpuslice.domain.allocation import peak_shares
from gpuslice.domain.marks import SYSTEM_CRITICAL
from gpuslice.domain.reasons import Reason
from gpuslice.scheduling.patience import YOUNG_SECONDS
from gpuslice.scheduling.plan import Protection, Remedy
from tests.histories import thrift
from tests.histories.cluster import CPUS
from tests.histories.tenants import CARD_BYTES, EXEMPT, MOVABLE_NAMESPACES, Workload
from tests.histories.tree import percent_of

# From when its victims have gone until a claimant must have started.
START_SECONDS = 30
# Until an offender must have gone, at an agent's third count, and until a back-off must have ended.
OFFENCE_SECONDS, BACK_OFF_SECONDS = 31, 600


@dataclass
class Claim:
    workload: Workload
    pods: list
    nodes: set
    waits_for: list
    since: float


class Referee:
    def __init__(self, cluster):
        self.cluster, self.claims, self.last_eviction = cluster, [], {}
        # For the workloads that a test follows: the victims of each of their plans.
        self.victims_of = {}
        # By card: since when it has had offenders that could go and must.
        self._short_since = {}

    def team(self, workload):
        """None for one that is in no team, and "" for the namespaces with no quota."""
        if name := self.cluster.tree.quota_of(workload):
            return name
        outside = workload.namespace == EXEMPT or workload.priority >= SYSTEM_CRITICAL
        return None if outside or not self.cluster.mins else ""

    def running(self, team):
        workloads = (it for it in self.cluster.workloads.values() if not it.opportunistic)
        return [pod for it in workloads if self.team(it) == team for pod in it.running]

    def is_protected(self, pod):
        cluster, workload = self.cluster, pod.workload
        least = cluster.min_runtimes.get(self.team(workload))
        least = cluster.patience.min_runtime if least is None else least
        has_quota = bool(self.team(workload))
        least = 0 if workload.opportunistic else least
        return (workload.protected and has_quota) or cluster.now < pod.started + least

    def bound(self, pod):
        self.assert_within_limits(pod)
        self._may_have_taken(pod.workload, {pod.node})
        pod.workload.most_running = max(pod.workload.most_running, len(pod.workload.running))

    def assert_within_limits(self, pod):
        cluster, team = self.cluster, self.team(pod.workload)
        there, cards = [it for it in cluster.pods.values() if it.node == pod.node], Counter()
        for other in there:
            cards.update({card: it.core for card, it in peak_shares(other.grants).items()})
        assert max(cards.values()) <= 100
        assert all(sum(self._on_card(card).values()) <= CARD_BYTES for card in cards)
        for card in peak_shares(pod.grants):
            held = (peak_shares(it.grants).get(card) for it in there)
            assert sum(it.memory_bytes for it in held if it) <= CARD_BYTES
        if team:
            bound = [it for it in cluster.pods.values() if it.node]
            held = cluster.tree.below(team, bound)
            assert cluster.tree.are_within_maxes(pod.workload, bound)
            assert percent_of(it for it in held if it.workload.protected) <= cluster.mins[team]

    def committed(self, plan, victims):
        cluster = self.cluster
        if plan.remedy is Remedy.BACKSTOP and plan.victims[0].reason is Reason.YIELDED:
            cluster.thrift.judge(None, *victims, Reason.YIELDED, plan)
            cluster.seen[Reason.YIELDED] += 1
            self.last_eviction[Reason.YIELDED] = cluster.now
            return
        if plan.remedy is Remedy.BACKSTOP:
            self._judge_offender(plan, *victims)
            return
        claimant = cluster.pods[plan.claimant.uid].workload
        reasons = {victim.uid: victim.reason for victim in plan.victims}
        bursts = [pod for pod in victims if reasons[pod.uid] is Reason.BURST]
        for pod in bursts:
            self._judge_burst(plan, pod)
        every, victims = victims, [pod for pod in victims if pod not in bursts]
        for pod in victims:
            cluster.seen[reasons[pod.uid]] += 1
            self.last_eviction[reasons[pod.uid]] = cluster.now
            assert not self.is_protected(pod)
            if reasons[pod.uid] in thrift.REASONS:
                cluster.thrift.judge(cluster.pods[plan.claimant.uid], pod, reasons[pod.uid], plan)
            else:
                assert not plan.claimant.marks.goes_last or reasons[pod.uid] is Reason.RELEASED
                self._judge(claimant, pod, reasons[pod.uid], plan, victims)
        if claimant in self.victims_of and plan.remedy.preempts:
            self.victims_of[claimant].append({pod.uid for pod in victims})
        for workload in {pod.workload for pod in victims if pod.workload.minimum}:
            left = [pod for pod in workload.running if pod not in victims]
            assert not left or len(left) >= workload.minimum
            cluster.seen["gangs shrunk" if left else "gangs ended"] += 1
        nodes = {promise.node for promise in plan.placements.values()}
        self._may_have_taken(claimant, nodes, reclaims=plan.remedy is Remedy.RECLAIM)
        if every and plan.placements:
            pods = [cluster.pods[uid] for uid in plan.placements]
            awaited = [cluster.pods[uid] for uid in plan.awaited if uid in cluster.pods]
            self.claims.append(Claim(claimant, pods, nodes, every + awaited, cluster.now))

    def blocked(self, blocked):
        """Of a reclaim. Only long work is spared. That the wait ends is for the mins to show."""
        cluster = self.cluster
        spared = (it for it, why in blocked.protected.items() if why is Protection.WORK)
        for pod in filter(None, map(cluster.pods.get, spared)):
            cluster.seen["long work spared"] += 1
            began = pod.spec.created if pod.workload.minimum else pod.started
            assert began + YOUNG_SECONDS < cluster.now

    def lost_memory(self, node):
        """A new excess may have taken room that was made for a claim."""
        self.claims = [it for it in self.claims if node not in it.nodes]

    def after_step(self):
        """Each eviction lets its claimant start, and no neighbour lacks its memory for long."""
        cluster = self.cluster
        self._assert_offenders_go()
        for claim in list(self.claims):
            waits_for = [pod for pod in claim.waits_for if pod.uid in cluster.pods]
            claim.since = cluster.now if waits_for else claim.since
            has_started = all(pod.node for pod in claim.pods)
            alive = sum(not pod.ends_by for pod in claim.workload.pods.values())
            gave_up = any(pod.uid not in cluster.pods for pod in claim.pods)
            gave_up |= alive < claim.workload.minimum  # A member has crashed, and is not replaced.
            if has_started or gave_up or any(pod.gone_at == inf for pod in waits_for):
                cluster.seen["claims met"] += has_started
                self.claims.remove(claim)
            else:
                assert cluster.now < claim.since + START_SECONDS, claim.workload

    def assert_mins_are_honoured(self):
        """No pod inside its team's min waits beside pods that are surely borrowed."""
        cluster = self.cluster
        for pod in cluster.pods.values():
            workload, team = pod.workload, self.team(pod.workload)
            if not team or pod.node or workload.minimum or pod.spec.marks.goes_last:
                continue
            bound = [it for it in cluster.pods.values() if it.node]
            kept = [it for it in bound if not self._is_surely_borrowed(it, team)]
            owners = [it for it in bound if not it.workload.opportunistic]
            inside = percent_of([*cluster.tree.below(team, owners), pod]) <= cluster.mins[team]
            if inside and cluster.tree.are_within_maxes(workload, [*kept, pod]):
                for node in [workload.node] if workload.node else cluster.gpus:
                    there = [it for it in cluster.pods.values() if it.node == node]
                    staying = [it for it in there if not self._is_surely_borrowed(it, team)]
                    assert not self._fits(workload, node, staying), workload

    def _on_card(self, card):
        """The grant of each pod that runs there."""
        pods = (it for it in self.cluster.pods.values() if it.node and not it.ends_by)
        shares = ((it, peak_shares(it.grants).get(card)) for it in pods)
        return {pod: share.memory_bytes for pod, share in shares if share}

    def _lacks_memory(self, card, offenders):
        grants = self._on_card(card)
        taken = sum(grants.values()) + sum(it.workload.excess for it in offenders)
        return taken > CARD_BYTES and grants.keys() - offenders

    def _judge_offender(self, plan, pod):
        cluster, greed, (card,) = self.cluster, self.cluster.greed, peak_shares(pod.grants)
        assert greed.measured_at[pod.node] == cluster.now and greed.has_stayed_over(pod)
        if plan.neighbour:
            offenders = set(filter(greed.has_stayed_over, self._on_card(card)))
            assert cluster.pods[plan.neighbour.uid] in (self._lacks_memory(card, offenders) or ())
        else:
            assert pod.node in greed.strict and not pod.workload.bursts
        cluster.seen[Reason.OVER_GRANT if plan.neighbour else "harmless offenders"] += 1
        self.last_eviction[Reason.OVER_GRANT] = cluster.now
        cluster.seen["protected offenders"] += self.is_protected(pod)
        cluster.seen["offenders in gangs"] += bool(pod.workload.minimum)
        # Its gang may have to wait for the replacement.
        self.claims = [it for it in self.claims if it.workload is not pod.workload]

    def _judge_burst(self, plan, pod):
        """Its Device shows it over its request, on a card that the claimant is to have."""
        cluster, (card,) = self.cluster, peak_shares(pod.grants)
        assert pod.workload.bursts and pod.uid in cluster.greed.devices[pod.node].bursting_pods
        assert any(card in dict(it.footprint.shares) for it in plan.placements.values())
        cluster.seen[Reason.BURST] += 1
        cluster.seen["bursts beside other victims"] += plan.remedy.preempts
        self.claims = [it for it in self.claims if it.workload is not pod.workload]

    def _assert_offenders_go(self):
        cluster, greed, by_card = self.cluster, self.cluster.greed, {}
        for pod in cluster.pods.values():
            assert cluster.now <= (pod.backs_off_since or inf) + BACK_OFF_SECONDS
            if greed.has_stayed_over(pod) and not pod.ends_by:
                by_card.setdefault((pod.node, *peak_shares(pod.grants)), set()).add(pod)
        since, self._short_since = self._short_since, {}
        for (node, card), pods in by_card.items():
            may_go = all(
                it.workload.budget is None or it.workload.disruptions_allowed for it in pods
            )
            is_strict = node in greed.strict and not all(it.workload.bursts for it in pods)
            must_go = is_strict or self._lacks_memory(card, pods)
            if may_go and must_go and greed.measured_at[node] == cluster.now:
                self._short_since[card] = since.get(card, cluster.now)
                assert cluster.now < self._short_since[card] + OFFENCE_SECONDS

    def _judge(self, claimant, pod, reason, plan, victims):
        cluster, workload = self.cluster, pod.workload
        ours, theirs = self.team(claimant), self.team(workload)
        if reason is Reason.MOVED:
            serves = workload.kind != "Job" and workload.namespace in MOVABLE_NAMESPACES
            assert (workload.movable or serves) and not (workload.pinned or workload.minimum)
        elif reason is Reason.RELEASED:
            assert workload is claimant and len(workload.running) < workload.minimum
            assert len(workload.pods) >= workload.minimum, "a member has yet to be made"
            assert len(workload.running) < workload.most_running, "it is only growing"
        elif reason is Reason.PREEMPTED:
            assert workload.priority < claimant.priority
            assert ours == theirs or None in (ours, theirs)
        elif reason is Reason.REBALANCED:
            assert None not in (ours, theirs) and ours != theirs
            first = min(cluster.pods[uid].spec.created for uid in plan.placements)
            assert cluster.now >= first + cluster.patience.rebalance_after
            if not cluster.search_paused:
                running = [pod for it in cluster.workloads.values() for pod in it.running]
                running = [it for it in running if not it.workload.opportunistic]
                cluster.tree.assert_has_less_for_its_weight(ours, theirs, running)
        else:
            assert ours and theirs is not None and ours != theirs
            kept = percent_of(it for it in self.running(ours) if it not in victims)
            assert kept + claimant.percent * len(plan.placements) <= cluster.mins[ours]
        from_another = reason.takes_back or (reason is Reason.PREEMPTED and ours is None)
        if theirs and from_another and not (ours is None and claimant.priority >= SYSTEM_CRITICAL):
            self._assert_was_borrowed(pod, theirs)

    def _assert_was_borrowed(self, pod, team):
        """If all of its team's pods down to its priority fit inside the min, it does."""
        running, priority = self.running(team), pod.workload.priority
        ahead = [it for it in running if it.workload.protected or it.workload.priority >= priority]
        assert percent_of(running) > self.cluster.mins[team]
        # A search that has paused may not know of a pod that has ended since.
        assert percent_of(ahead) > self.cluster.mins[team] or self.cluster.busy

    def _may_have_taken(self, workload, nodes, *, reclaims=False):
        """A claim that ranks higher may have used the room, or the team's limit, of another."""
        for claim in list(self.claims):
            theirs, ours = self.team(claim.workload), self.team(workload)
            rivals = None not in (ours, theirs) and ours != theirs
            outranks = reclaims if rivals else workload.priority > claim.workload.priority
            top, its_top = (self.cluster.tree.line(it)[-1] for it in (ours, theirs))
            if outranks and (nodes & claim.nodes or (top and top == its_top)):
                self.cluster.seen["claims outranked"] += 1
                self.claims.remove(claim)

    def _is_surely_borrowed(self, pod, claimant):
        workload, team = pod.workload, self.team(pod.workload)
        if pod.ends_by or workload.budget is not None:
            return False
        if workload.opportunistic or team in (None, claimant):
            return workload.opportunistic
        if self.is_protected(pod) or workload.priority >= SYSTEM_CRITICAL:
            return False
        least, running = self.cluster.mins.get(team, 0), self.running(team)
        ahead = [
            it for it in running if it.workload.protected or it.spec.priority > workload.priority
        ]
        size = pod.percent * min(workload.minimum or 1, len(workload.running))
        return size > least - (percent_of(ahead) if percent_of(ahead) <= least else 0)

    def _fits(self, workload, node, staying):
        free = Counter({gpu.uuid: 100 for gpu in self.cluster.gpus[node]})
        for pod in staying:
            free.subtract(dict.fromkeys(peak_shares(pod.grants), min(pod.workload.percent, 100)))
        roomy = sum(it >= min(workload.percent, 100) for it in free.values())
        has_cpus = workload.cpu + sum(pod.workload.cpu for pod in staying) <= CPUS
        has_port = not (workload.port and any(pod.workload.port for pod in staying))
        return has_cpus and has_port and roomy >= max(workload.percent // 100, 1)
