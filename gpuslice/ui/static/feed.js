// Asks the server every second for the reports that have changed.

import { sentence } from "./format.js";
import { chosen } from "./link.js";

const EVERY_MS = 1000;
// The server is silent while it works through a very large cluster.
const PATIENCE_MS = 30_000;
const LOST = {
  0: "It has stopped, or the network is down. Trying again.",
  401: "Its password has changed. Reload the page to give the new one.",
  403: "It was started again. Open the new address that it printed.",
};
const PROXY = "Your sign-in at its proxy has ended. Reload the page to sign in again.";

let wake = () => {};
export const askNow = () => wake();

/**
 * Calls back with the latest of each topic, and with:
 * `lost`, why there is no news; `stranger`, why the reader must sign in; and `asOf`, when it was
 * last known to be true. That one changes without a call.
 */
export async function follow(onChange) {
  let [versions, reports] = [{}, {}];
  for (;;) {
    const woken = new Promise((resolve) => (wake = resolve));
    const { namespace: named, pod } = chosen();
    const namespace = named || pod.split("/")[0] || reports.viewer?.namespace || "";
    const { news = {}, asOf, ...state } = await ask(Object.values(versions), namespace);
    // Another person, namespace or run of the server: nothing of the last may stay.
    const afresh = news.viewer || (state.stranger != null && reports.viewer);
    if (afresh) [versions, reports] = [{}, {}];
    if (!state.lost) reports.asOf = asOf;
    const now = { lost: undefined, byCluster: false, stranger: undefined, ...state };
    const changes = Object.entries(news);
    if (afresh || changes.length || Object.keys(now).some((it) => now[it] !== reports[it])) {
      reports = { ...reports, ...now };
      for (const [topic, { version, value }] of changes) {
        versions[topic] = version;
        reports[topic] = value;
      }
      onChange(reports);
    }
    const starting = !reports.usage && reports.viewer && !reports.viewer.refusal;
    const rested = new Promise((resolve) => setTimeout(resolve, EVERY_MS / (starting ? 4 : 1)));
    await Promise.race([rested, woken]);
    if (document.hidden) {
      await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
    }
  }
}

export function send(route, query = {}, options = {}) {
  // Not a relative address, which would inherit a password from the page's and be refused.
  const address = new URL(route, location.origin + location.pathname);
  address.search = new URLSearchParams(query);
  return fetch(address, {
    signal: AbortSignal.timeout(PATIENCE_MS),
    redirect: "manual",
    headers: { "X-Gpuslice-Page": "1" },
    ...options,
  });
}

/** The server's own refusals are JSON. Any other is a proxy's, or the gate's. */
export const refusalIn = (response) => response.json().then((it) => it.refusal, () => undefined);

async function ask(known, namespace) {
  try {
    const response = await send("news", { known, namespace });
    if (response.type === "opaqueredirect") return { lost: PROXY };
    if (response.ok) {
      const asOf = Date.now() - 1000 * Number.parseFloat(response.headers.get("X-Gpuslice-Age"));
      return { news: await response.json(), asOf };
    }
    const refusal = await refusalIn(response);
    if (response.status === 401 && refusal != null) return { stranger: refusal };
    if (refusal) return { lost: sentence(refusal), byCluster: true };
    return { lost: LOST[response.status] ?? `Its answer is ${response.status}.` };
  } catch {
    return { lost: LOST[0] };
  }
}
