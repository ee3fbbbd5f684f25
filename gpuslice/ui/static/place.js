// Where the reader was. The browser cannot return there by itself, as the page is empty on loading.

const landmarks = () => [...document.querySelectorAll("[data-card], .panel")];
const nameOf = (element) => element.dataset.card ?? element.id;

export function storage(kind) {
  try {
    return window[kind];
  } catch {
    // The browser keeps no data for this site.
    return null;
  }
}

/** By a landmark, since what is out of sight has only a guessed height. */
export function rememberPlace() {
  const landmark = landmarks().find((it) => it.getBoundingClientRect().bottom > 0);
  const place = scrollY > 0 && landmark && [nameOf(landmark), landmark.getBoundingClientRect().top];
  storage("sessionStorage")?.setItem("place", JSON.stringify([location.href, place]));
}

export function returnToPlace() {
  const [address, place] = JSON.parse(storage("sessionStorage")?.getItem("place") ?? "[]");
  const again = performance.getEntriesByType("navigation")[0]?.type !== "navigate";
  const [name, top] = (again && address === location.href && place) || [];
  const landmark = landmarks().find((it) => nameOf(it) === name);
  if (landmark) {
    const align = () => scrollBy(0, landmark.getBoundingClientRect().top - top);
    align();
    // What has come into sight now has its real height.
    requestAnimationFrame(() => setTimeout(align));
  } else if (location.hash) document.getElementById(location.hash.slice(1))?.scrollIntoView();
}
