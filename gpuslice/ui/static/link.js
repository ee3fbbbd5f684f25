// The address holds all that the reader has chosen, so any view can be shared.

const FILTERS = ["q", "pod", "node", "model", "namespace", "show"];
const PARAMETERS = [...FILTERS, "page", "card", "all"];

export const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));
export const isFiltered = (choice) => FILTERS.some((name) => choice[name]);

export function chosen() {
  const query = new URLSearchParams(location.search);
  return Object.fromEntries(PARAMETERS.map((name) => [name, query.get(name) ?? ""]));
}

/** This view's address with some changes. Another filter starts from the first page. */
export function linkTo(changes) {
  const restart = FILTERS.some((name) => name in changes) ? { page: "" } : {};
  const choice = Object.entries({ ...chosen(), ...restart, ...changes });
  const query = String(new URLSearchParams(choice.filter(([, value]) => value)));
  return query ? `?${query.replaceAll("%2F", "/")}` : "./";
}

/** All that is known of one pod, and of no pod whose name only starts like it. */
export const linkToPod = (pod) => linkTo({ ...NO_FILTERS, card: "", pod });

export function go(address, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address);
  dispatchEvent(new Event("popstate"));
}
