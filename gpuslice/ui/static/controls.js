// What the keyboard and the pointer do. All but the theme end in a change of address.

import { chosen, go, linkTo } from "./link.js";
import { storage } from "./place.js";

const search = document.querySelector("#search");
const dialog = document.querySelector("#detail");
let typing;
// One search is one step of the history, however many keys it takes.
let searching = false;

export function listen() {
  addEventListener("click", followLink);
  addEventListener("keydown", onKey);
  addEventListener("popstate", () => {
    clearTimeout(typing);
    searching = false;
  });
  search.addEventListener("input", () => {
    // Browsers limit how often the address may change.
    clearTimeout(typing);
    typing = setTimeout(applySearch, 120);
  });
  search.addEventListener("blur", endSearch);
  listenToDialog();
  document.querySelector("#theme").addEventListener("click", switchTheme);
  const theme = storage("localStorage")?.getItem("theme");
  if (theme) document.documentElement.dataset.theme = theme;
}

function listenToDialog() {
  let pressedOutside = false;
  let clickedInside = false;
  // The rest of the double click that opened it is meant for nothing here.
  const isLeftOver = (event) => event.detail > 1 && !clickedInside;
  dialog.addEventListener("mousedown", (event) => {
    pressedOutside = event.target === dialog;
    if (isLeftOver(event)) event.preventDefault();
  });
  const onClick = (event) => {
    if (isLeftOver(event)) {
      event.preventDefault();
      event.stopPropagation();
      return;
    }
    clickedInside = true;
    // A selection that is dragged past the edge ends in a click outside, too.
    if (pressedOutside && event.target === dialog) dialog.close();
  };
  dialog.addEventListener("click", onClick, { capture: true });
  dialog.addEventListener("close", () => {
    clickedInside = false;
    // With nothing in it, it has closed for lack of news, and not at the reader's wish.
    if (!dialog.open && dialog.firstChild && chosen().card) go(linkTo({ card: "" }));
  });
}

function applySearch() {
  if (search.value === chosen().q) return;
  go(linkTo({ q: search.value }), { replace: searching });
  searching = true;
}

function endSearch() {
  applySearch();
  searching = false;
}

function toResults() {
  endSearch();
  (document.querySelector("a.card") ?? document.querySelector("#waiting summary"))?.focus();
}

function toSearch() {
  search.focus({ preventScroll: true });
  search.setSelectionRange(0, search.value.length);
}

function followLink(event) {
  const link = event.target.closest("a[href]");
  const elsewhere = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (!link || elsewhere || link.hash) return;
  event.preventDefault();
  if (link.ariaDisabled) return;
  go(link.href);
  if (link.closest(".pager")) document.querySelector("#list").scrollIntoView({ block: "nearest" });
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || dialog.open) return;
  const onCard = event.target.matches("a.card");
  const press = (rel) => () => document.querySelector(`.pager [rel=${rel}]`)?.click();
  const actions = event.target.matches("input, select")
    ? event.target === search && { ArrowDown: toResults, Enter: toResults }
    : {
        "/": toSearch,
        j: () => step(1),
        k: () => step(-1),
        "[": press("prev"),
        "]": press("next"),
        ...(onCard && { ArrowDown: () => step(1), ArrowUp: () => step(-1) }),
      };
  if (!actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
}

/** With no focused card in sight, it starts from the first card that is. */
function step(by) {
  const cards = [...document.querySelectorAll("a.card")];
  const below = Number.parseFloat(getComputedStyle(document.documentElement).scrollPaddingTop);
  const inSight = (card) => {
    const { top, bottom } = card.getBoundingClientRect();
    return bottom > below && top < innerHeight;
  };
  const at = cards.indexOf(document.activeElement);
  if (at >= 0 && inSight(cards[at])) cards[at + by]?.focus();
  else (cards.find((it) => it.getBoundingClientRect().top >= below) ?? cards.at(-1))?.focus();
}

/** Switching back to the system's theme follows the system again. */
function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = theme === system ? "" : theme;
  storage("localStorage")?.setItem("theme", dataset.theme);
}
