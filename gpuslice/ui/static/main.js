// Draws the page from the reports and the address, again whenever either changes.

import { cardsSection } from "./cards.js";
import { listen } from "./controls.js";
import { detail } from "./detail.js";
import { h, render } from "./dom.js";
import { account, namespaceForm, signInForm } from "./door.js";
import { askNow, follow } from "./feed.js";
import { moment, sentence } from "./format.js";
import { chosen } from "./link.js";
import { fitMap } from "./map.js";
import { clusterOf, sieveOf } from "./model.js";
import { ownPage } from "./own.js";
import { clusterPanels, linksToMatches, panel } from "./panels.js";
import { rememberPlace, returnToPlace } from "./place.js";
import { summary } from "./summary.js";
import { forgetAnswers, keepAsking } from "./waiting.js";

// The server confirms its reports every few seconds.
const FRESH_MS = 15_000;

const element = (id) => document.getElementById(id);

let reports = {};
let cluster = null;
let opened = "";
let returned = false;

function draw() {
  const troubled = drawContact();
  const choice = chosen();
  render(element("account"), account(reports.viewer));
  render(element("page"), content(choice, troubled));
  const [dialog, card] = [element("detail"), cluster ? choice.card : ""];
  render(dialog, card && detail(cluster, card));
  if (!card) dialog.close();
  else if (card !== opened && !dialog.open) dialog.showModal();
  opened = card;
  if (fitMap()) draw();
}

function content(choice, troubled) {
  if (reports.stranger != null) return signInForm(reports.stranger);
  if (reports.viewer?.refusal) return namespaceForm(reports.viewer);
  if (!cluster) return !troubled && h("p.empty", null, "Reading the cluster…");
  if (reports.own) return ownPage(cluster, reports, choice);
  const sieve = sieveOf(choice);
  const panels = clusterPanels(cluster, reports, choice, sieve);
  return [
    summary(cluster, reports),
    cardsSection(cluster, reports, choice, sieve, linksToMatches(panels, choice)),
    h("aside", null, panels.map((it) => panel(it, choice))),
  ];
}

function troubleOf({ lost, byCluster, asOf, cluster: { problem } = {} }) {
  if (lost) return [byCluster ? "Cannot read the cluster." : "Cannot reach gpuslice ui.", lost];
  if (problem) return ["Cannot read the cluster.", `${sentence(problem)} Trying again.`];
  return Date.now() - asOf > FRESH_MS && ["No news.", "The cluster is slow to answer."];
}

function drawContact() {
  const { asOf, stranger, viewer, cluster: { name } = {} } = reports;
  const trouble = troubleOf(reports);
  const age = cluster && (asOf ? `from ${moment(asOf)}` : "out of date");
  const atDoor = stranger != null || viewer?.refusal;
  const state = trouble ? "Offline" : cluster ? "Live" : atDoor ? "" : "Connecting";
  document.title = [viewer?.namespace, name, "gpuslice"].filter(Boolean).join(" · ");
  document.body.dataset.state = state.toLowerCase();
  render(element("cluster"), name);
  render(element("contact"), state);
  render(
    element("alert"),
    trouble &&
      h("p", null, h("b", null, trouble[0]), ` ${trouble[1]}`, age && ` What you see is ${age}.`),
  );
  return Boolean(trouble);
}

function showAddress() {
  const { q } = chosen();
  if (element("search").value !== q) element("search").value = q;
  // The address may name another namespace.
  if (reports.own || reports.viewer?.refusal) askNow();
  draw();
}

listen();
addEventListener("popstate", showAddress);
addEventListener("resize", () => fitMap() && draw());
addEventListener("pagehide", () => cluster && rememberPlace());
// Also while a request hangs.
setInterval(drawContact, 1000);
showAddress();
keepAsking(draw);
follow((latest) => {
  const same = latest.usage === reports.usage && latest.use === reports.use;
  if (latest.viewer !== reports.viewer) forgetAnswers();
  reports = latest;
  if (!same) cluster = reports.usage ? clusterOf(reports.usage, reports.use) : null;
  draw();
  if (cluster && !returned) returnToPlace();
  returned ||= Boolean(cluster);
});
