// All that is known of the chosen card.

import { bars, remarks, stateOf } from "./bars.js";
import { limitsOf, sizeOf } from "./cards.js";
import { h, wrapping } from "./dom.js";
import { bytes } from "./format.js";
import { NO_FILTERS, linkTo, linkToPod } from "./link.js";

export function detail(cluster, id) {
  const card = cluster.cards.find((it) => it.id === id);
  const onclick = (event) => event.target.closest("dialog").close();
  return h(
    "div.sheet",
    null,
    h(
      "div.heading",
      null,
      h("h2", { id: "detail-title" }, wrapping(id)),
      h("button.chip", { type: "button", onclick }, "Close"),
    ),
    card ? about(card) : h("p.quiet", null, "The cluster has no such card."),
  );
}

function about(card) {
  const { node } = card;
  const stranded = card.stranded ? ", which fits no running or waiting GPU pod" : "";
  const free = `${bytes(card.freeMemoryBytes)} and ${card.freeCore}% of the compute${stranded}`;
  const nothing = card.closed ? `Nothing, because ${card.closed}` : "Nothing";
  const facts = {
    Node: [
      h("a", { href: linkTo({ ...NO_FILTERS, card: "", node: node.name }) }, wrapping(node.name)),
      node.fault && ` takes no new GPU pods: ${node.fault}`,
    ],
    Model: `${card.model}, ${sizeOf(card)}`,
    UUID: h("code", null, card.uuid),
    Free: card.sliced && (card.freeMemoryBytes ? free : nothing),
    "No slice": card.unmanagedBytes && `${bytes(card.unmanagedBytes)} is in use outside any slice`,
    Isolation: card.sliced && limitsOf(node),
  };
  const fact = ([title, text]) => text && [h("dt", null, title), h("dd", { key: title }, text)];
  return [
    h("div.bars", null, bars(card)),
    remarks(card),
    h("dl", null, Object.entries(facts).map(fact)),
    card.slices.length > 0 && table(["Pod"], card.slices.map((it) => sliceRow(it))),
  ];
}

export function table(firstTitles, rows) {
  const titles = [...firstTitles, "Memory used", "Compute used"];
  return h(
    "table",
    null,
    h("thead", null, h("tr", null, titles.map((it) => h("th", { scope: "col" }, it)))),
    h("tbody", null, rows),
  );
}

export function sliceRow(it, ...moreCells) {
  const cell = (title, used, rest) =>
    h(
      "td.amount",
      { "data-title": title },
      used ? h("b", null, used) : h("span.quiet", { title: "Use is unknown" }, "?"),
      rest,
    );
  const { memoryBytes, core } = it.use ?? {};
  const limit = it.limitBytes ? `, limit ${bytes(it.limitBytes)}` : "";
  const granted = it.memoryBytes ? bytes(it.memoryBytes) : "the whole card";
  return h(
    "tr",
    { key: it.key },
    h(
      "th",
      { scope: "row" },
      it.namespace ? h("a", { href: linkToPod(it.key) }, wrapping(it.title ?? it.key)) : it.key,
      it.bursting && h("span.tag", null, "bursting"),
      stateOf(it) && h("span.tag", { class: stateOf(it) }, it.over ? "over its grant" : "idle"),
      it.offered && h("span.tag", null, "past its idle timeout"),
      it.opportunistic && h("span.tag", null, "opportunistic"),
      it.terminating && h("span.tag", null, "terminating"),
      it.starting && h("span.tag", null, "starting"),
    ),
    moreCells,
    cell("Memory", memoryBytes != null && bytes(memoryBytes), ` of ${granted}${limit}`),
    cell("Compute", core != null && `${core}%`, it.core ? ` of ${it.core}%` : ", none reserved"),
  );
}
