// Joins what is granted with what is used, and picks out what the reader has asked for.

import { sum } from "./format.js";

export const SHOWS = {
  free: { title: "With room", has: (card) => card.freeMemoryBytes > 0 },
  idle: { title: "Idle", ofSlice: (slice) => slice.idle },
  over: { title: "Over grant", ofSlice: (slice) => slice.over },
  reserved: { title: "Reserved", has: (card) => Boolean(card.reservation) },
  unhealthy: { title: "Unhealthy", has: (card) => !card.healthy },
};

export const cardId = (node, minor) => `${node}/gpu-${minor}`;
export const takesNode = (reservation) => reservation.wholeNode || !reservation.minors.length;

export function clusterOf(usage, use) {
  const measured = new Map(use?.slices?.map((it) => [`${it.uuid} ${it.pod}`, it]));
  const reservations = Map.groupBy(usage.reservations, (it) => it.node);
  const cards = usage.nodes.flatMap((node) =>
    node.cards.map((card) => cardOf(node, card, measured, reservations.get(node.name) ?? [])),
  );
  return { ...usage, cards, slices: cards.flatMap((card) => card.slices) };
}

function cardOf(node, given, measured, reservations) {
  const card = { ...given, node, id: cardId(node.name, given.minor) };
  card.model ||= "unknown";
  card.sliced = card.mode === "slices" || card.mode === "draining";
  card.reservation = reservations.find((it) => takesNode(it) || it.minors.includes(card.minor));
  card.slices = card.pods.map((pod) => {
    // One entry with no namespace stands for all the pods that the reader may not see.
    const key = pod.namespace ? `${pod.namespace}/${pod.name}` : pod.name;
    const use = measured.get(`${card.uuid} ${key}`);
    const excesses = card.overGrant.filter((it) => `${it.namespace}/${it.pod}` === key);
    const excessBytes = sum(excesses, (it) => it.excessBytes);
    const beyond = excessBytes > 0 || (pod.memoryBytes > 0 && use?.memoryBytes > pod.memoryBytes);
    const bursting = beyond && pod.limitBytes > 0 && !(use?.memoryBytes > pod.limitBytes);
    const over = (beyond && !bursting) || Boolean(use?.overCore);
    return { ...pod, key, card, use, excessBytes, over, bursting, idle: Boolean(use?.idle) };
  });
  card.slices.sort((a, b) => b.memoryBytes - a.memoryBytes || (a.key < b.key ? -1 : 1));
  card.text = `${card.id} ${card.model} ${card.uuid}`.toLowerCase();
  return card;
}

/** Tests for the search and the filters. What is asked of a slice must all hold of one slice. */
export function sieveOf({ q, pod, node, model, namespace, show }) {
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const text = (...parts) => {
    const all = words.length ? parts.join(" ").toLowerCase() : "";
    return words.every((word) => all.includes(word));
  };
  const inNamespace = (...names) => !namespace || names.includes(namespace);
  const ofPod = (...keys) => !pod || keys.includes(pod);
  const onNode = (name) => !node || name === node;
  const { has = () => true, ofSlice } = Object.hasOwn(SHOWS, show) ? SHOWS[show] : {};
  const slice = (it) =>
    inNamespace(it.namespace) &&
    ofPod(it.key) &&
    text(it.card.text, it.key) &&
    (!ofSlice || ofSlice(it));
  // Otherwise the card is wanted for its own sake.
  const bySlice = (it) => Boolean(namespace || pod || ofSlice) || !text(it.text);
  const card = (it) =>
    onNode(it.node.name) &&
    (!model || it.model === model) &&
    has(it) &&
    (!bySlice(it) || it.slices.some(slice));
  return { text, inNamespace, ofPod, onNode, slice, bySlice, card };
}

/** A word for what is wrong with an unhealthy card, and the reason. */
export function conditionOf(card) {
  const cordon = /^cordoned(?:: (.*))?$/s.exec(card.note);
  return cordon ? ["Cordoned", cordon[1] ?? ""] : ["Unhealthy", card.note];
}
