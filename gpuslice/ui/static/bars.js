// One card as two bars of slices, memory above compute, with each slice's use inside its grant.

import { h, wrapping } from "./dom.js";
import { bytes, sum, width } from "./format.js";
import { conditionOf } from "./model.js";

const MODES = {
  mig: "Divided into MIG instances",
  mps: "Shared through MPS",
  "time-slicing": "Shared by time-slicing",
};

/** `found` are the slices that the reader looks for, if any. */
export function bars(card, found = []) {
  if (!card.sliced) {
    return h("span.bar.memory.other", null, MODES[card.mode] ?? "Not shared as slices");
  }
  const held = sum(card.slices, (it) => it.memoryBytes + it.excessBytes) + card.unmanagedBytes;
  const memory = Math.max(card.memoryBytes, held);
  const coreOf = (it) => (it.use?.overCore ? Math.max(it.core, it.use.core) : it.core);
  const core = Math.max(card.core, sum(card.slices, coreOf));
  const piece = (slice, size, used, ...label) =>
    h(
      "span.slice",
      {
        key: slice.key,
        class: [
          stateOf(slice),
          used == null && "unknown",
          !slice.namespace && "others",
          slice.terminating && "terminating",
          found.includes(slice) && "found",
        ],
        style: size,
        title: `${slice.key}\n${amounts(slice).join("\n")}`,
      },
      label,
    );
  const fill = (used, granted) => used != null && h("span.used", { style: width(used, granted) });
  return [
    h(
      "span.bar.memory",
      null,
      card.slices.map((it) => [
        piece(
          it,
          // A card of unknown size is sold whole.
          card.memoryBytes ? width(it.memoryBytes, memory) : width(1, card.slices.length),
          it.use?.memoryBytes,
          fill(it.use?.memoryBytes, it.memoryBytes),
          h("span.label", null, shortened(it.name), h("span", null, memoryOf(it))),
        ),
        it.excessBytes > 0 &&
          h("span.slice.excess", { key: `${it.key} excess`, style: width(it.excessBytes, memory) }),
      ]),
      card.unmanagedBytes > 0 &&
        h("span.slice.unmanaged", {
          style: width(card.unmanagedBytes, memory),
          title: `${bytes(card.unmanagedBytes)} is in use outside any slice`,
        }),
    ),
    h(
      "span.bar.compute",
      null,
      card.slices
        .filter((it) => it.core)
        .map((it) =>
          piece(it, width(coreOf(it), core), it.use?.core, fill(it.use?.core, coreOf(it))),
        ),
    ),
  ];
}

/** Replicas differ only at the end of their names, so it is the middle that gives way. */
function shortened(name) {
  const at = name.length > 10 ? Math.max(name.lastIndexOf("-"), name.length - 6) : name.length;
  return h("b", null, h("span", null, name.slice(0, at)), h("span", null, name.slice(at)));
}

/** By name, since a small slice has no room for its own. */
export function foundSlices(slices) {
  const line = (it) =>
    h("span", { key: it.key }, h("b", null, wrapping(it.key)), ` · ${memoryOf(it)}`);
  return slices.length > 0 && h("span.remark.found", null, slices.map(line));
}

export const stateOf = (slice) => (slice.over ? "over" : slice.idle ? "idle" : "");

function memoryOf(slice) {
  const granted = slice.memoryBytes ? bytes(slice.memoryBytes) : "the whole card";
  const used = slice.use?.memoryBytes;
  const amount = used == null ? granted : `${bytes(used)} of ${granted}`;
  const limit = slice.limitBytes && `limit ${bytes(slice.limitBytes)}`;
  const states = [slice.bursting && "bursting", stateOf(slice), slice.terminating && "terminating"];
  return [amount, limit, ...states].filter(Boolean).join(" · ");
}

function amounts(slice) {
  const used = slice.use?.core == null ? "" : `${slice.use.core}% used, `;
  return [
    `Memory: ${memoryOf(slice)}${slice.use ? "" : " granted, use unknown"}`,
    `Compute: ${used}${slice.core ? `${slice.core}% granted` : "none reserved"}`,
  ];
}

/** Whatever keeps new pods off the card. */
export function remarks(card) {
  const remark = (tone, title, text) =>
    h("span.remark", { key: title, class: tone }, h("b", null, title), text && ` · ${text}`);
  return [
    card.healthy ? card.note && remark("", "Note", card.note) : remark("bad", ...conditionOf(card)),
    card.overGrant.map((it) =>
      remark(
        ...(it.limitBytes || it.withinLimit ? ["", "Bursting"] : ["over", "Over its grant"]),
        `Container ${it.container} of ${it.namespace}/${it.pod} uses up to ` +
          `${bytes(it.grantedBytes + it.excessBytes)} on a grant of ${bytes(it.grantedBytes)}`,
      ),
    ),
    card.slices
      .filter((it) => it.use?.overCore)
      .map((it) => {
        const uses = `uses ${it.use.core}% of the compute on a grant of ${it.core}%`;
        return remark("over", "Over its grant", `${it.key} ${uses}`);
      }),
    card.mode === "draining" && remark("", "Draining", "It takes no new slices"),
    card.reservation && remark("reserved", "Reserved", `For ${card.reservation.pod}`),
  ];
}

export function legend(cluster) {
  const has = (test) => cluster.slices.some(test);
  const keys = [
    has((it) => it.use) && [["used", "Used"], ["granted", "Granted"]],
    has((it) => it.namespace && !it.use) && [["unknown", "Granted, use unknown"]],
    has((it) => !it.namespace) && [["others", "Other namespaces"]],
    has((it) => it.terminating) && [["terminating", "Terminating"]],
    has((it) => it.idle) && [["idle", "Idle"]],
    has((it) => it.over) && [["over", "Over its grant"]],
    cluster.cards.some((it) => it.unmanagedBytes) && [["unmanaged", "Used with no slice"]],
  ];
  const key = ([kind, title]) => h("li", { key: kind }, h("i.key", { class: kind }), title);
  return h(
    "ul.legend",
    { "aria-label": "Legend" },
    h("li", null, h("i.key.both"), "Memory above, compute below"),
    keys.filter(Boolean).flat().map(key),
  );
}
