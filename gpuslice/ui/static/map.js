// A large cluster at a glance: a cell for each card, by model and node. Cells of one colour
// share a path, so thousands of them are a dozen elements.

import { h } from "./dom.js";
import { bytes, counted, percent, sum } from "./format.js";
import { go, linkTo } from "./link.js";

const KINDS = {
  level0: "Empty",
  level1: "",
  level2: "",
  level3: "",
  level4: "Full",
  idle: "Mostly idle",
  bad: "Unhealthy",
  closed: "Closed",
  other: "Not sliced",
};

let widthPx = 800;

/** Whether the map must be drawn again to fill the room that it has. */
export function fitMap() {
  const room = document.querySelector(".cells")?.clientWidth || widthPx;
  const changed = room !== widthPx;
  widthPx = room;
  return changed;
}

export function map(cards, matching) {
  const area = Math.sqrt((widthPx * 160) / cards.length);
  const step = Math.max(4, Math.min(14, Math.round(area)));
  const models = [...Map.groupBy(cards, (card) => card.model)]
    .filter(([, own]) => own.some((card) => matching.has(card)))
    .sort(([a], [b]) => (a < b ? -1 : 1));
  const present = new Set(cards.map(kindOf));
  const key = ([kind, title]) =>
    (kind.startsWith("level") || present.has(kind)) &&
    h("li", { key: kind, class: kind }, h("i.key", { class: kind }), title);
  return h(
    "div.box.map",
    null,
    models.map(([model, own]) =>
      h("div.model", { key: model }, heading(model, own), cells(model, own, matching, step)),
    ),
    h("ul.legend", { "aria-label": "Legend of the map" }, Object.entries(KINDS).map(key)),
  );
}

function heading(model, cards) {
  const sliced = cards.filter((card) => card.sliced);
  const granted = sum(sliced, (card) => card.grantedMemoryBytes);
  const share = percent(granted, sum(sliced, (card) => card.memoryBytes));
  const free = bytes(sum(cards, (card) => card.freeMemoryBytes));
  return h(
    "div.heading",
    null,
    h("h3", null, h("a", { href: linkTo({ model }) }, model)),
    h("span", null, counted(cards.length, "card")),
    sliced.length > 0 && h("span.amounts", null, `${share} granted · ${free} free`),
  );
}

function kindOf(card) {
  if (!card.healthy) return "bad";
  if (!card.sliced) return "other";
  if (card.closed) return "closed";
  const taken = card.memoryBytes - card.freeMemoryBytes;
  if (!card.slices.length && !card.unmanagedBytes && card.freeCore && !taken) return "level0";
  const idle = sum(card.slices, (it) => it.idle * it.memoryBytes);
  if (idle > card.memoryBytes / 2) return "idle";
  const full = card.memoryBytes ? taken / card.memoryBytes : 1;
  return `level${Math.min(4, 1 + Math.floor(full * 3.1))}`;
}

function cells(model, cards, matching, step) {
  const [gap, tall] = [Math.ceil(step / 2), step + 2];
  const nodes = [...Map.groupBy(cards, (card) => card.node).values()];
  // Many nodes of one size are spread to both edges.
  const usual = step * nodes[0].length;
  const across = Math.floor((widthPx + gap) / (usual + gap));
  const between = across > 8 ? (widthPx - across * usual) / (across - 1) : gap;
  const places = [];
  let [x, y] = [0, 0];
  for (const own of nodes) {
    for (const [index, card] of own.entries()) {
      const needs = step * (index ? 1 : own.length);
      if (x && x + needs > widthPx + 0.5) [x, y] = [0, y + tall + gap];
      places.push({ card, x: Math.round(x), y });
      x += step;
    }
    x += between;
  }
  const classOf = ({ card }) => (matching.has(card) ? kindOf(card) : "unmatched");
  const square = (it) => `M${it.x} ${it.y}h${step - 1}v${tall}h${1 - step}z`;
  const under = ({ currentTarget, clientX, clientY }) => {
    const { left, top } = currentTarget.getBoundingClientRect();
    const within = (offset, size) => offset >= 0 && offset < size;
    const hit = (it) => within(clientX - left - it.x, step) && within(clientY - top - it.y, tall);
    return places.find(hit)?.card;
  };
  return h(
    "div.cells",
    {
      onpointermove: (event) => (event.currentTarget.title = describe(under(event))),
      onclick: (event) => under(event) && go(linkTo({ card: under(event).id })),
    },
    h(
      "svg",
      { width: "100%", height: y + tall, role: "img", "aria-label": `The ${model} cards` },
      [...Map.groupBy(places, classOf)].map(([kind, own]) =>
        h("path", { key: kind, class: kind, d: own.map(square).join("") }),
      ),
    ),
  );
}

function describe(card) {
  if (!card) return "";
  const held = `${counted(card.slices.length, "slice")}, ${bytes(card.freeMemoryBytes)} free`;
  const room = card.closed ? `Closed: ${card.closed}` : held;
  return `${card.id}\n${card.healthy ? room : card.note || "Unhealthy"}`;
}
