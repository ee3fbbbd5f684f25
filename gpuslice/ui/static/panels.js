// Beside the cards: what is kept for those who wait, the teams, evictions, idle slices and faults.

import { h, wrapping } from "./dom.js";
import { bytes, counted, duration, moment, number, sentence, width } from "./format.js";
import { NO_FILTERS, isFiltered, linkTo, linkToPod } from "./link.js";
import { conditionOf, sieveOf, takesNode } from "./model.js";
import { waitingPanel } from "./waiting.js";

const FEW = 4;
const MOST = 200;

export function clusterPanels(cluster, reports, choice, sieve) {
  const ofAnyCard = sieveOf({ ...choice, show: "" });
  return [
    waitingPanel(reports, choice, sieve),
    reservationsPanel(cluster, sieve),
    teamsPanel(cluster, sieve),
    evictionsPanel(reports.evictions, sieve),
    idlePanel(cluster, reports.use, ofAnyCard),
    healthPanel(cluster, ofAnyCard),
  ].filter(Boolean);
}

/** A pod that is on no card may be in one of the lists. */
export function linksToMatches(panels, { q, pod, namespace }) {
  const link = ({ id, noun, items }) =>
    h("a.match", { key: id, href: `#${id}` }, `See ${counted(items.length, noun)}.`);
  return q || pod || namespace ? panels.filter((it) => it.noun && it.items.length).map(link) : [];
}

export function panel({ id, title, items, total, row, empty, note, few = FEW, list }, choice) {
  const open = choice.all === id;
  const shown = items.slice(0, open ? MOST : few);
  const narrowed = isFiltered(choice) && items.length < total;
  const count = narrowed ? `${number(items.length)} of ${number(total)}` : number(total);
  const more = items.length > MOST ? `Show the first ${MOST}` : `Show all ${items.length}`;
  return h(
    "section.box.panel",
    { id, "aria-labelledby": `${id}-title`, tabindex: -1 },
    h("h2", { id: `${id}-title` }, title, total > 0 && [" ", h("span.count", null, count)]),
    shown.length > 0 && (list ? list(shown.map(row)) : h("ul", null, shown.map(row))),
    !shown.length && (total || empty) && h("p.quiet", null, total ? "None matches." : empty),
    note,
    items.length > few &&
      h("a.more", { href: linkTo({ all: open ? "" : id }) }, open ? "Show fewer" : more),
  );
}

export function evictionsPanel(evictions, sieve, own) {
  const { entries = [], total = 0, days, problem } = evictions ?? {};
  const keyOf = (it) => `${it.namespace}/${it.name}`;
  const items = entries.filter(
    (it) =>
      sieve.inNamespace(it.namespace, it.forPod.split("/")[0]) &&
      sieve.ofPod(keyOf(it), it.forPod) &&
      sieve.onNode(it.node) &&
      sieve.text(keyOf(it), it.controller, it.node, it.team, it.reason, it.message),
  );
  const row = (it) => {
    const when = h("time", { datetime: it.time, title: it.time }, moment(it.time));
    const where = it.node ? ` It ran on ${it.node}.` : "";
    const text = [h("span.tag", null, it.reason), ` ${sentence(it.message)}${where}`];
    const key = keyOf(it);
    return item(`${it.uid} ${it.time}`, linkToPod(key), own ? it.name : key, when, text);
  };
  const command = h("code", null, "gpuslice history");
  return {
    id: "evictions",
    title: "Evictions",
    noun: "eviction",
    items,
    total,
    row,
    empty: evictions ? !problem && `No pod was evicted in the last ${days} days.` : "Looking…",
    note: [
      problem && h("p.quiet", { key: "problem" }, sentence(`cannot read the history: ${problem}`)),
      total > entries.length && h("p.quiet", null, "Older ones are only in ", command, "."),
    ],
  };
}

export function reservationsPanel({ reservations }, sieve) {
  if (!reservations.length) return null;
  const row = (it) => {
    const place = takesNode(it) ? it.node : `${it.node}/gpu-${it.minors.join(", gpu-")}`;
    const pods = it.waitsFor.length;
    const once = pods ? `, once ${counted(pods, "pod")} there ${pods > 1 ? "end" : "ends"}` : "";
    const href = linkTo({ ...NO_FILTERS, node: it.node, show: "reserved" });
    return item(`${it.pod} ${it.node}`, href, place, null, `For ${it.pod}${once}`);
  };
  const items = reservations.filter(
    ({ pod, node }) =>
      sieve.inNamespace(pod.split("/")[0]) &&
      sieve.ofPod(pod) &&
      sieve.onNode(node) &&
      sieve.text(pod, node),
  );
  return { id: "reservations", title: "Reservations", items, total: reservations.length, row };
}

export function teamsPanel({ teams, quotaFaults = [] }, sieve) {
  if (!teams.length && !quotaFaults.length) return null;
  // Those below a team come after it, so going backwards keeps the parents of what matches.
  const kept = new Set();
  for (const { name, parent, namespaces } of teams.toReversed()) {
    const matches = sieve.inNamespace(...namespaces) && sieve.text(name, parent, ...namespaces);
    if (matches || kept.has(name)) kept.add(name).add(parent);
  }
  const items = teams.filter((it) => kept.has(it.name));
  const row = (team) => {
    const [namespace, another] = team.namespaces;
    const isLink = namespace && namespace !== "*" && !another;
    const name = isLink ? h("a", { href: linkTo({ namespace }) }, team.name) : team.name;
    const fair = `${team.usedCards} of a fair share of ${team.fairShareCards} cards`;
    const past = `It has borrowed ${team.pastUseCards} cards on average lately`;
    return h(
      "li.team",
      { key: team.name, style: `--depth:${team.depth}`, "aria-level": team.depth + 1 },
      h("b", { title: team.namespaces.join(", ") }, name),
      h("span.quiet", { title: past }, fair),
      team.problem && h("p.bad", null, sentence(team.problem)),
      team.limits.map(share),
    );
  };
  const note = quotaFaults.map((it) => h("p.bad", null, sentence(it)));
  return { id: "teams", title: "Teams", items, total: teams.length, row, note };
}

function share(limit) {
  const [used, min, max, borrowed] = limit.readable;
  const whole = Math.max(limit.used, limit.min, limit.max ?? 0);
  const bounds = [min === "-" ? "no min" : `min ${min}`, max === "-" ? "no max" : `max ${max}`];
  return h(
    "div.share",
    { key: limit.resource },
    h(
      "span.bar.meter",
      null,
      h("span.own", { style: width(limit.used - limit.borrowed, whole) }),
      h("span.borrowed", { style: width(limit.borrowed, whole) }),
      limit.min > 0 && h("span.min", { style: width(limit.min, whole) }),
    ),
    h("span.quiet", null, `${limit.counts}: `, h("b", null, used), bounds.map((it) => ` · ${it}`)),
    limit.overMax
      ? h("span.tag.bad", null, "over its max")
      : limit.borrowed > 0 && h("span.lent", null, `${borrowed} borrowed`),
  );
}

function idlePanel({ slices }, use, sieve) {
  const idle = slices.filter((it) => it.idle).sort((a, b) => b.memoryBytes - a.memoryBytes);
  const unknown = slices.filter((it) => it.use?.idle == null).length;
  const reasons = use?.problems ?? [];
  const row = ({ card, key, memoryBytes, use: { idleSeconds } }) => {
    const since = idleSeconds ? `, idle for ${duration(idleSeconds)}` : "";
    const href = linkTo({ card: card.id });
    return item(`${card.id} ${key}`, href, key, bytes(memoryBytes), `On ${card.id}${since}`);
  };
  return {
    id: "idle",
    title: "Idle slices",
    items: idle.filter((it) => sieve.card(it.card) && sieve.slice(it)),
    total: idle.length,
    row,
    empty: use ? !unknown && "No slice is idle." : "Measuring…",
    note:
      use &&
      unknown > 0 &&
      h(
        "div.quiet",
        null,
        h("p", null, `Not known for ${counted(unknown, "slice")}, which may be busy or idle.`),
        reasons.map((text) => h("p", null, sentence(text))),
      ),
  };
}

function healthPanel(cluster, sieve) {
  const cards = cluster.cards.filter((card) => !card.healthy);
  const nodes = cluster.nodes.filter((node) => node.fault);
  const matching = new Set(cluster.cards.filter(sieve.card).map((card) => card.node));
  const unreadable = (it) => !it.cards.length && sieve.onNode(it.name) && sieve.text(it.name);
  const ofCard = (card) => {
    const [word, reason] = conditionOf(card);
    const tag = h("span.tag.bad", null, word.toLowerCase());
    return item(card.id, linkTo({ card: card.id }), card.id, tag, reason);
  };
  const ofNode = ({ name, fault }) => {
    const href = linkTo({ ...NO_FILTERS, node: name });
    return item(name, href, name, h("span.tag", null, "takes no GPU pods"), sentence(fault));
  };
  return {
    id: "health",
    title: "Health",
    items: [
      ...cards.filter(sieve.card),
      ...nodes.filter((it) => matching.has(it) || unreadable(it)),
    ],
    total: cards.length + nodes.length,
    row: (it) => (it.node ? ofCard(it) : ofNode(it)),
    empty: "No card is unhealthy or cordoned.",
  };
}

function item(key, href, title, aside, text) {
  return h(
    "li.item",
    { key },
    h("a", { href }, wrapping(title)),
    h("span.aside", null, aside),
    text && h("span.quiet", null, text),
  );
}
