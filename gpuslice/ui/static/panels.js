// Beside the cards: who waits, what is kept for them, the teams, idle slices and faults.

import { h } from "./dom.js";
import { bytes, counted, duration, number, sentence, width } from "./format.js";
import { NO_FILTERS, isFiltered, linkTo } from "./link.js";
import { conditionOf, takesNode } from "./model.js";

const FEW = 4;
const MOST = 200;

export function panels(cluster, reports, choice, sieve) {
  const all = [
    waitingPanel(reports.waiting, sieve),
    cluster.reservations.length > 0 && reservationsPanel(cluster, sieve),
    cluster.teams.length > 0 && teamsPanel(cluster, sieve),
    idlePanel(cluster, reports.use, sieve),
    healthPanel(cluster, sieve),
  ];
  return h("aside", null, all.filter(Boolean).map((it) => panel(it, choice)));
}

function panel({ id, title, items, total, row, empty, note }, choice) {
  const open = choice.all === id;
  const shown = items.slice(0, open ? MOST : FEW);
  const narrowed = isFiltered(choice) && items.length < total;
  const count = narrowed ? `${number(items.length)} of ${number(total)}` : number(total);
  const more = items.length > MOST ? `Show the first ${MOST}` : `Show all ${items.length}`;
  return h(
    "section.box.panel",
    { id, "aria-labelledby": `${id}-title`, tabindex: -1 },
    h("h2", { id: `${id}-title` }, title, total > 0 && [" ", h("span.count", null, count)]),
    shown.length > 0 && h("ul", null, shown.map(row)),
    !shown.length && (total || empty) && h("p.quiet", null, total ? "None matches." : empty),
    note,
    items.length > FEW &&
      h("a.more", { href: linkTo({ all: open ? "" : id }) }, open ? "Show fewer" : more),
  );
}

function waitingPanel(waiting, sieve) {
  const entries = waiting?.entries ?? [];
  const items = entries.filter(
    (it) => sieve.inNamespace(it.namespace) && sieve.text(it.gang, ...it.pods),
  );
  const unexplained = waiting?.problem && `Cannot explain: ${waiting.problem}`;
  return {
    id: "waiting",
    title: "Waiting",
    items,
    total: waiting?.total ?? 0,
    row: (it, index) => waiter(it, index === 0, it.onDemand),
    empty: waiting ? unexplained || "No GPU pod waits." : "Looking…",
    note: [
      unexplained &&
        entries.length > 0 &&
        h(
          "p.quiet",
          { key: "old" },
          `These rows are from ${new Date(waiting.at * 1000).toLocaleTimeString()}. `,
          sentence(unexplained),
        ),
      waiting?.total > entries.length &&
        h(
          "p.quiet",
          { key: "rest" },
          `The ${number(entries.length)} most urgent are here. For another, run `,
          h("code", null, "gpuslice explain"),
          ".",
        ),
    ],
  };
}

function waiter(entry, open, tooFarBack) {
  const name = entry.gang || entry.pods[0];
  const pending = tooFarBack ? "Far back in the line" : "Explaining…";
  const byHand = { Help: [`Run gpuslice explain ${entry.pods[0]}`] };
  const sections = tooFarBack ? byHand : entry.sections;
  const section = ([title, rows]) => [
    h("dt", { key: title }, title),
    h("dd", { key: title }, rows.map((text) => h("p", null, text))),
  ];
  return h(
    "li",
    { key: `${entry.gang && "gang"} ${name}` },
    h(
      "details",
      { open },
      h(
        "summary",
        null,
        h("b", null, name),
        entry.gang && h("span.tag", null, `gang · ${counted(entry.pods.length, "pod")}`),
        entry.summary
          ? h("span.verdict", { class: entry.verdict }, sentence(entry.summary))
          : h("span.verdict.quiet", null, pending),
      ),
      h("dl", null, Object.entries(sections).map(section)),
    ),
  );
}

function reservationsPanel({ reservations }, sieve) {
  const row = (it) => {
    const place = takesNode(it) ? it.node : `${it.node}/gpu-${it.minors.join(", gpu-")}`;
    const pods = it.waitsFor.length;
    const once = pods ? `, once ${counted(pods, "pod")} there ${pods > 1 ? "end" : "ends"}` : "";
    const href = linkTo({ ...NO_FILTERS, node: it.node, show: "reserved" });
    return item(`${it.pod} ${it.node}`, href, place, null, `For ${it.pod}${once}`);
  };
  const items = reservations.filter(
    ({ pod, node }) =>
      sieve.inNamespace(pod.split("/")[0]) && sieve.onNode(node) && sieve.text(pod, node),
  );
  return { id: "reservations", title: "Reservations", items, total: reservations.length, row };
}

function teamsPanel({ teams }, sieve) {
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
      team.limits.map(share),
    );
  };
  return { id: "teams", title: "Teams", items, total: teams.length, row };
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
    limit.borrowed > 0 && h("span.lent", null, `${borrowed} borrowed`),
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
    items: idle.filter((it) => sieve.found(it.card) && sieve.slice(it)),
    total: idle.length,
    row,
    empty: use ? (!unknown || unknown < slices.length) && "No slice is idle." : "Measuring…",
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
  const matching = new Set(cluster.cards.filter(sieve.found).map((card) => card.node));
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
      ...cards.filter(sieve.found),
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
    h("a", { href }, title),
    h("span.aside", null, aside),
    text && h("span.quiet", null, text),
  );
}
