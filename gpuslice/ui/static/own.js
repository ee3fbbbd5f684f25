// One namespace's page: its pods first, then what it could have, and what it has lost.

import { cardsSection, exactChips } from "./cards.js";
import { sliceRow, table } from "./detail.js";
import { h, wrapping } from "./dom.js";
import { enter } from "./door.js";
import { bytes, counted, moment, sentence } from "./format.js";
import { NO_FILTERS, linkTo } from "./link.js";
import { sieveOf } from "./model.js";
import { evictionsPanel, panel, reservationsPanel, teamsPanel } from "./panels.js";
import { waitingPanel } from "./waiting.js";

export function ownPage(cluster, reports, given) {
  // The namespace has chosen the page, and narrows nothing on it.
  const choice = { ...given, namespace: "" };
  const [sieve, all] = [sieveOf(choice), sieveOf(NO_FILTERS)];
  const teams = teamsPanel(cluster, all);
  const draw = (it) => it && panel(it, choice);
  return [
    heading(reports, choice),
    h(
      "div.column",
      null,
      draw(waitingPanel(reports, choice, sieve)),
      draw(runningPanel(cluster, reports.own, sieve)),
      draw(evictionsPanel(reports.evictions, sieve, true)),
    ),
    h(
      "aside",
      null,
      offersPanel(reports.own),
      draw(teams && { ...teams, title: "Your team's share", total: 0 }),
      draw(reservationsPanel(cluster, sieve)),
    ),
    cluster.cards.some(sieveOf({ ...choice, show: "" }).card) &&
      h("div.column.shared", null, cardsSection(cluster, reports, choice, sieve, [])),
  ];
}

function heading({ viewer: { namespace, namespaces }, own }, choice) {
  const options = [...new Set([...namespaces, namespace])].sort();
  const onchange = (event) => enter(event.target.value);
  return h(
    "div.toolbar.namespace",
    null,
    h(
      "div.filters",
      null,
      h("h2", null, `Namespace ${namespace}`),
      options.length > 1 &&
        h(
          "select",
          { id: "namespace", "aria-label": "namespace", value: namespace, onchange },
          options.map((value) => h("option", { key: value, value }, value)),
        ),
      exactChips(choice),
    ),
    h("p", { class: own.stale || own.problem ? "bad" : "quiet" }, aboutReport(own)),
  );
}

function aboutReport({ at, stale, partial, problem }) {
  if (problem) return sentence(`shares, room and use are unknown: ${problem}`);
  if (!at) return "It has no report yet. One follows its first GPU pod within a minute.";
  return [
    `Shares, room and use are from ${moment(at * 1000)}.`,
    stale && " That is out of date. Ask an administrator whether gpuslice-reporter runs.",
    partial && " The report is full, so it leaves out some pods and cards.",
  ];
}

/** A row for each pod on each card. The report may not know a pod that has just started. */
function runningPanel(cluster, { running }, sieve) {
  const cards = new Map(cluster.cards.map((it) => [it.uuid, it]));
  const all = running.flatMap(({ pod, node, status, slices }) => {
    const [namespace, title] = pod.split("/");
    const state = { starting: status === "Pending", terminating: status === "Terminating" };
    return slices.map((held) => {
      const card = cards.get(held.uuid);
      const reported = card?.slices.find((it) => it.key === pod);
      return { ...reported, ...held, ...state, key: pod, namespace, title, node, card };
    });
  });
  const row = (it) => {
    const where = it.card
      ? [h("a", { href: linkTo({ card: it.card.id }) }, wrapping(it.card.id)), it.card.model]
      : wrapping(it.node);
    return sliceRow(it, h("td.where", null, where));
  };
  const matches = (it) =>
    sieve.ofPod(it.key) && sieve.onNode(it.node) && sieve.text(it.key, it.node, it.card?.text);
  return {
    id: "running",
    title: "Slices that your pods hold",
    items: all.filter(matches),
    total: all.length,
    few: 20,
    row,
    list: (rows) => table(["Pod", "Card"], rows),
    empty: "No pod of yours has a slice.",
  };
}

function offersPanel({ at, startsNow }) {
  const row = ({ model, memoryBytes, core, wholeCards }) =>
    h(
      "li",
      { key: model },
      h("b", null, model || "unknown"),
      h("p", null, `On one card, up to ${bytes(memoryBytes)} and ${core}% of the compute`),
      wholeCards > 0 && h("p", null, `On one node, up to ${counted(wholeCards, "whole card")}`),
    );
  const spec = { id: "offers", title: "Would start now", items: startsNow, total: 0, few: 20, row };
  return at > 0 && panel({ ...spec, empty: "No free room is open to your namespace." }, {});
}
