// The whole cluster in six figures, whatever the filters say.

import { h, wrapping } from "./dom.js";
import { bytes, counted, number, percent, sum, width } from "./format.js";
import { linkTo } from "./link.js";
import { cardId } from "./model.js";

export function summary(cluster, { waiting, use }) {
  const { totals, slices } = cluster;
  const measured = slices.filter((it) => it.use?.idle != null);
  const idle = slices.filter((it) => it.idle);
  const idleUnknown = !idle.length && measured.length < slices.length;
  const idleBytes = sum(idle, (it) => it.memoryBytes);
  const fit = totals.largestSlice;
  const waits = waiting && !waiting.problem ? waiting.total : totals.waitingPods;
  const faulty = cluster.nodes.filter((node) => node.fault).length;
  const used = (amountOf) => slices.map(amountOf).filter((it) => it != null);
  const memory = used((it) => it.use?.memoryBytes);
  const core = used((it) => it.use?.core);
  // What was not measured may be in use too.
  const atLeast = (known) => (known.length < slices.length ? "≥\u00a0" : "");
  return h(
    "ul.summary",
    { "aria-label": "The whole cluster" },
    tile("Memory granted", percent(totals.grantedMemoryBytes, totals.memoryBytes), {
      meter: meter(totals.grantedMemoryBytes, memory, totals.memoryBytes),
      note: [
        `${bytes(totals.grantedMemoryBytes)} of ${bytes(totals.memoryBytes)}`,
        memory.length > 0 && `, ${atLeast(memory)}${bytes(sum(memory, Number))} used`,
        `, ${bytes(totals.freeMemoryBytes)} free`,
      ],
    }),
    tile("Compute granted", percent(totals.grantedCore, totals.core), {
      meter: meter(totals.grantedCore, core, totals.core),
      note: [
        `of ${counted(totals.cards - totals.cardsInOtherModes, "card")}`,
        core.length > 0 && `, ${atLeast(core)}${percent(sum(core, Number), totals.core)} used`,
      ],
    }),
    tile("Largest free slice", fit ? bytes(fit.memoryBytes) : "None", {
      href: fit && linkTo({ card: cardId(fit.node, fit.minor) }),
      note: fit
        ? [`with ${fit.core}% of the compute, on `, wrapping(cardId(fit.node, fit.minor))]
        : "no card has room",
    }),
    tile("Waiting", number(waits), {
      href: "#waiting",
      note: waits === 1 ? "pod or gang" : "pods or gangs",
    }),
    tile("Idle slices", idleUnknown ? "–" : `${atLeast(measured)}${number(idle.length)}`, {
      href: "#idle",
      tone: idle.length > 0 && "idle",
      note: idleUnknown
        ? use ? `unknown for ${counted(slices.length - measured.length, "slice")}` : "measuring…"
        : `holding ${atLeast(measured)}${idle.length ? bytes(idleBytes) : "nothing"}`,
    }),
    tile("Unhealthy cards", number(totals.unhealthyCards), {
      href: "#health",
      tone: totals.unhealthyCards > 0 && "bad",
      note: faulty ? `and ${counted(faulty, "node")} closed` : `of ${number(totals.cards)}`,
    }),
  );
}

function tile(title, figure, { href, tone, note, meter }) {
  return h(
    "li",
    { key: title },
    h(
      href ? "a.tile" : "div.tile",
      { href },
      h("span.title", null, title),
      h("span.reading", null, h("span.figure", { class: tone }, figure), meter),
      h("span.note", null, note),
    ),
  );
}

function meter(granted, uses, whole) {
  return h(
    "span.bar.meter",
    null,
    h(
      "span.slice",
      { class: !uses.length && "unknown", style: width(granted, whole) },
      h("span.used", { style: width(sum(uses, Number), granted) }),
    ),
  );
}
