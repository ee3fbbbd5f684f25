// The cards that match, a page at a time, under their nodes.

import { bars, foundSlices, legend, remarks } from "./bars.js";
import { h, wrapping } from "./dom.js";
import { bytes, number } from "./format.js";
import { NO_FILTERS, go, isFiltered, linkTo } from "./link.js";
import { map } from "./map.js";
import { SHOWS, sieveOf } from "./model.js";

const PAGE_CARDS = 64;

/** `elsewhere` links to the lists in which the search has found something. */
export function cardsSection(cluster, reports, choice, sieve, elsewhere) {
  const matching = cluster.cards.filter(sieve.card);
  const pages = pagesOf(matching);
  const at = Math.max(1, Math.min(Number.parseInt(choice.page, 10) || 1, pages.length));
  const all = number(cluster.cards.length);
  const count = isFiltered(choice) ? `${number(matching.length)} of ${all}` : all;
  const title = reports.own ? "Cards that your pods use " : "Cards ";
  return h(
    "section",
    { id: "cards", "aria-labelledby": "cards-title" },
    h(
      "div.toolbar",
      null,
      h("h2", { id: "cards-title" }, title, h("span.count", null, count)),
      filters(cluster, reports, choice),
    ),
    matching.length > PAGE_CARDS && map(cluster.cards, new Set(matching)),
    matching.length
      ? [
          h("div.caption", { id: "list" }, legend(cluster), pager(at, pages.length)),
          pages[at - 1].map(([node, cards]) => nodeBox(node, cards, sieve)),
          h("div.caption.last", null, pager(at, pages.length)),
        ]
      : nothing(cluster, elsewhere),
  );
}

/** No node is split between pages. */
function pagesOf(cards) {
  const pages = [];
  let room = 0;
  for (const [node, own] of Map.groupBy(cards, (card) => card.node)) {
    if (own.length > room) {
      pages.push([]);
      room = PAGE_CARDS;
    }
    pages.at(-1).push([node, own]);
    room -= own.length;
  }
  return pages;
}

function filters(cluster, { waiting, evictions, own }, choice) {
  const pods = [cluster.slices, waiting?.entries ?? [], evictions?.entries ?? []].flat();
  const namespaces = pods.map((it) => it.namespace);
  const models = cluster.cards.map((it) => it.model);
  const chip = ([name, { title }]) => {
    const found = cluster.cards.filter(sieveOf({ ...choice, show: name }).card);
    const on = choice.show === name;
    const href = linkTo({ show: on ? "" : name });
    return (
      (on || cluster.cards.some(sieveOf({ ...NO_FILTERS, show: name }).card)) &&
      h(
        "a.chip",
        { key: name, href, "aria-current": on && "true" },
        `${title} `,
        h("span", null, number(found.length)),
      )
    );
  };
  return h(
    "div.filters",
    null,
    !own && exactChips(choice),
    Object.entries(SHOWS).map(chip),
    !own &&
      h("div.menus", null, menu("model", models, choice), menu("namespace", namespaces, choice)),
  );
}

/** The choices that only a link can make, each with the way to undo it. */
export function exactChips(choice) {
  const chip = ([name, title]) =>
    choice[name] &&
    h(
      "a.chip.exact",
      { key: name, href: linkTo({ [name]: "" }), "aria-current": "true", title: `All ${name}s` },
      h("b", null, `${title} ${choice[name]}`),
      " ×",
    );
  return Object.entries({ pod: "Pod", node: "Node" }).map(chip);
}

function menu(name, values, choice) {
  const options = [...new Set([...values, choice[name]])].filter(Boolean).sort();
  const onchange = (event) => go(linkTo({ [name]: event.target.value }));
  return h(
    "select",
    { id: name, "aria-label": name, class: choice[name] && "set", value: choice[name], onchange },
    h("option", { value: "" }, `All ${name}s`),
    options.map((value) => h("option", { key: value, value }, value)),
  );
}

function pager(at, pages) {
  const step = (rel, title, to) => {
    const there = to >= 1 && to <= pages;
    const href = linkTo({ page: Math.min(to, pages) > 1 ? Math.min(to, pages) : "" });
    return h("a.chip", { key: rel, rel, href, "aria-disabled": !there && "true" }, title);
  };
  return (
    pages > 1 &&
    h(
      "nav.pager",
      { "aria-label": "Pages" },
      `Page ${number(at)} of ${number(pages)}`,
      step("prev", "Previous", at - 1),
      step("next", "Next", at + 1),
    )
  );
}

function nothing(cluster, elsewhere) {
  if (elsewhere.length) return h("p.box.empty", null, "It is on no card. ", elsewhere);
  const clear = h("a", { href: linkTo(NO_FILTERS) }, "Clear the search and the filters");
  const doctor = h("code", null, "gpuslice doctor");
  return cluster.cards.length
    ? h("p.box.empty", null, "No card matches. ", clear)
    : h("p.box.empty", null, "No node reports a GPU. Run ", doctor, ".");
}

function nodeBox(node, cards, sieve) {
  const models = Map.groupBy(node.cards, (card) => card.model || "unknown");
  const has = [...models].map(([model, own]) => `${own.length} × ${model}`).join(", ");
  return h(
    "section.box.node",
    { key: node.name, style: `--cards:${cards.length}` },
    h(
      "div.heading",
      null,
      h("h3", null, h("a", { href: linkTo({ node: node.name }) }, wrapping(node.name))),
      h("span", null, has),
      cards.some((card) => card.sliced) && h("span.limits", null, limitsOf(node)),
    ),
    node.fault && h("p.remark.bad", null, h("b", null, "Takes no new GPU pods:"), ` ${node.fault}`),
    cards.map((card) => row(card, sieve)),
  );
}

export function limitsOf({ enforcement: { memory, compute } }) {
  if (memory !== compute) return `Memory limits are ${memory}, compute limits are ${compute}`;
  return memory === "enforced" ? "Limits are enforced" : `Limits are ${memory}, not enforced`;
}

function row(card, sieve) {
  const none = card.closed ? "Closed" : card.memoryBytes > 0 && "Full";
  const free = card.freeMemoryBytes
    ? [h("b", null, `${bytes(card.freeMemoryBytes)} free`), `${card.freeCore}% compute`]
    : card.sliced && none;
  const found = sieve.bySlice(card) ? card.slices.filter(sieve.slice) : [];
  return h(
    "a.card",
    { key: card.id, href: linkTo({ card: card.id }), "data-card": card.id },
    h("span.name", null, h("b", null, `gpu-${card.minor}`), sizeOf(card)),
    h("span.bars", null, bars(card, found)),
    h("span.room", null, free),
    foundSlices(found),
    remarks(card),
  );
}

export const sizeOf = (card) => (card.memoryBytes ? bytes(card.memoryBytes) : "size unknown");
