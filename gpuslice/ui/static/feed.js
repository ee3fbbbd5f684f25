// Asks the server every second for the reports that have changed.

const EVERY_MS = 1000;
// The server is silent while it works through a very large cluster.
const PATIENCE_MS = 30_000;
const NEW_ADDRESS = "It was started again. Open the new address that it printed.";

/** Calls back with the latest of each topic, and with `lost`, which says why there is no news. */
export async function follow(onChange) {
  const versions = {};
  let reports = {};
  for (;;) {
    let news = {};
    let lost = "";
    try {
      news = await ask(Object.values(versions));
    } catch (error) {
      lost = error.cause ?? "Start it again.";
    }
    const changes = Object.entries(news);
    if (changes.length || lost !== reports.lost) {
      reports = { ...reports, lost };
      for (const [topic, { version, value }] of changes) {
        versions[topic] = version;
        reports[topic] = value;
      }
      onChange(reports);
    }
    if (!lost && !reports.cluster?.problem) reports.heardAt = new Date();
    await new Promise((resolve) => setTimeout(resolve, reports.usage ? EVERY_MS : EVERY_MS / 4));
    if (document.hidden) {
      await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
    }
  }
}

async function ask(known) {
  // Not a relative address, which would inherit a password from the page's and be refused.
  const address = new URL(`news?known=${known}`, location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 403) throw new Error("refused", { cause: NEW_ADDRESS });
  if (!response.ok) throw new Error("refused", { cause: `Its answer is ${response.status}.` });
  return response.json();
}
