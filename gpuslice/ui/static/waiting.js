// The line: who waits, in which place, and why.

import { h, wrapping } from "./dom.js";
import { send } from "./feed.js";
import { counted, duration, moment, number, sentence } from "./format.js";

const EVERY_MS = 2000;
const MOST_ASKED = 8;

// By pod, the explanations of open rows that the server makes only when it is asked.
let answers = new Map();
let wake = () => {};

export const forgetAnswers = () => (answers = new Map());

export async function keepAsking(onAnswer) {
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    const rows = document.hidden ? [] : [...document.querySelectorAll("[data-ask][open]")];
    // Those that have none come first, so that every open row gets one.
    const age = (pod) => answers.get(pod)?.askedAt ?? 0;
    const pods = rows.map((it) => it.dataset.ask).sort((a, b) => age(a) - age(b));
    const kept = answers;
    for (const pod of [...kept.keys()].filter((it) => !pods.includes(it))) kept.delete(pod);
    for (const pod of pods.slice(0, MOST_ASKED)) {
      kept.set(pod, { ...(await answerFor(pod, kept.get(pod))), askedAt: Date.now() });
      onAnswer();
    }
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, EVERY_MS))]);
  }
}

async function answerFor(pod, last) {
  const response = await send("explain", { pod }).catch(() => {});
  const row = response?.ok ? await response.json().catch(() => undefined) : undefined;
  return row === undefined ? { row: last?.row, failed: true } : { row };
}

export function waitingPanel({ waiting, own }, choice, sieve) {
  let place = 0;
  const entries = (waiting?.entries ?? []).map((it) =>
    own || it.gated ? it : { ...it, place: ++place },
  );
  const items = entries.filter(
    (it) =>
      sieve.inNamespace(it.namespace) && sieve.ofPod(...it.pods) && sieve.text(it.gang, ...it.pods),
  );
  const isCut = waiting?.total > entries.length;
  const unlisted = { pods: [choice.pod], onDemand: true, unlisted: true, sections: {} };
  if (isCut && choice.pod && !items.length) items.push(unlisted);
  const named = (it) => it.pods.find((pod) => sieve.ofPod(pod) && sieve.text(pod)) ?? it.pods[0];
  const unexplained = waiting?.problem && `Cannot explain: ${waiting.problem}`;
  const since = `These rows are from ${moment(waiting?.at * 1000)}. `;
  return {
    id: "waiting",
    title: "Waiting",
    noun: "waiting pod",
    items,
    total: waiting?.total ?? 0,
    few: own ? 10 : undefined,
    row: (it, index) => waiter(it, named(it), index < (own ? 3 : 1), own),
    empty: waiting ? unexplained || `No GPU pod ${own ? "of yours " : ""}waits.` : "Looking…",
    note: [
      unexplained && entries.length > 0 && h("p.quiet", null, since, sentence(unexplained)),
      isCut &&
        h(
          "p.quiet",
          { key: "rest" },
          `The first ${number(entries.length)} are here. For another, run `,
          h("code", null, "gpuslice explain"),
          ".",
        ),
    ],
  };
}

function waiter(entry, pod, open, own) {
  const asks = entry.onDemand || (!own && !entry.summary);
  const answer = asks ? answers.get(pod) : undefined;
  const told = answer?.row && answer.row.at >= (entry.at ?? 0) ? answer.row : entry;
  const name = entry.gang || pod;
  const [others, size] = [entry.pods.length - 1, counted(entry.pods.length, "pod")];
  const section = ([title, rows]) => [
    h("dt", { key: title }, title),
    h("dd", { key: title }, rows.map((text) => h("p", null, text))),
  ];
  return h(
    "li",
    { key: `${entry.gang && "gang"} ${name}` },
    h(
      "details",
      { open, "data-ask": asks && pod, ontoggle: (event) => event.target.open && asks && wake() },
      h(
        "summary",
        null,
        h("b", null, wrapping(own ? name.replace(`${entry.namespace}/`, "") : name)),
        entry.gang
          ? h("span.tag", null, `gang · ${size}`)
          : others > 0 && h("span.tag", null, `and ${number(others)} like it`),
        placeOf(entry, own),
        told.summary
          ? h("span.verdict", { class: told.verdict }, sentence(told.summary))
          : h("span.verdict.quiet", null, whyUntold(entry, answer, own)),
      ),
      h("dl", null, Object.entries({ ...told.sections, ...outlook(entry, told) }).map(section)),
    ),
  );
}

function placeOf({ place, gated }, own) {
  if (!place) return gated && h("span.tag", { key: "place" }, "not in line");
  const of = own?.inLine ? ` of ${number(own.inLine)}` : "";
  return place === 1
    ? h("span.tag.next", { key: "place" }, "first in line")
    : h("span.tag", { key: "place" }, `number ${number(place)}${of} in line`);
}

function whyUntold(entry, answer, own) {
  if (answer?.failed) return "It cannot be explained now. Trying again.";
  if (answer && entry.unlisted) return "It does not wait for a GPU.";
  if (entry.onDemand && !answer) return "Open it to see why it waits.";
  return own ? "The namespace's report does not explain it yet." : "Explaining…";
}

/** Rounded up, where `duration` rounds down. */
function upTo(seconds) {
  const unit = seconds < 60 ? 1 : seconds < 2 * 3600 ? 60 : seconds < 48 * 3600 ? 3600 : 86400;
  return duration(Math.ceil(seconds / unit) * unit);
}

function outlook({ recentWait: wait }, { at }) {
  const lately =
    wait &&
    `Of ${counted(wait.pods, "pod")} of its size (${wait.size}) that started in the last day, ` +
      `half waited at most ${upTo(wait.medianSeconds)}, and nine in ten at most ` +
      `${upTo(wait.p90Seconds)}.`;
  const isOld = at > 0 && Date.now() / 1000 - at > 60;
  return { ...(lately && { Lately: [lately] }), ...(isOld && { "As of": [moment(at * 1000)] }) };
}
