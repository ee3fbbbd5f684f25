// Amounts in words, as the CLI writes them.

const UNITS = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

// Intl.NumberFormat is slow to start, and would delay the first paint.
export const number = (amount) => String(amount).replace(/\B(?=(\d{3})+$)/g, ",");
export const counted = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const percent = (part, whole) => (whole ? `${Math.floor((100 * part) / whole)}%` : "–");
export const sum = (items, amountOf) => items.reduce((all, it) => all + (amountOf(it) ?? 0), 0);

/** It rounds down, so that a size shown as free can really be had. */
export function bytes(amount) {
  const at = UNITS.findLastIndex((_, index) => amount >= 1024 ** (index + 1));
  return at < 0 ? `${amount}` : `${Math.floor((amount * 10) / 1024 ** (at + 1)) / 10}${UNITS[at]}`;
}

export function duration(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} days`;
}

/** With the day, unless that is today. */
export function moment(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  const day = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
  return today ? date.toLocaleTimeString() : date.toLocaleString(undefined, day);
}

export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1).replace(/\.?$/, ".")}`;

export const width = (part, whole) =>
  `width:${whole ? Math.min(100, (100 * part) / whole).toFixed(2) : 0}%`;
