// Views describe the page, and `render` changes only what differs. An element that stays is
// never replaced, which is what keeps focus, scroll and selected text through an update.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

/** An element, as in h("a.chip", {href}, "text"). A string among the children is always text. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, class: more, ...rest } = attributes ?? {};
  rest.class = [...classes, more].flat().filter(Boolean).join(" ") || null;
  return { tag, key: key ?? rest.id ?? selector, attributes: rest, children };
}

/** A name that wraps between its parts. */
export const wrapping = (name) =>
  name.split(/(?<=[/._])/).map((it, at) => [at > 0 && h("wbr"), it]);

export function render(parent, ...children) {
  const wanted = keyed(children);
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = described.get(node)?.key;
    if (wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? create(child, parent);
    update(node, key, child);
    // Moving a node would drop its focus, so the others move around it.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function keyed(children) {
  const wanted = new Map();
  const seen = new Map();
  for (const child of children.flat(Infinity).filter(Boolean)) {
    const name = child.tag ? `${child.tag} ${child.key}` : "";
    seen.set(name, (seen.get(name) ?? 0) + 1);
    wanted.set(`${seen.get(name)} ${name}`, child);
  }
  return wanted;
}

function create({ tag }, parent) {
  if (!tag) return document.createTextNode("");
  return document.createElementNS(tag === "svg" ? SVG : parent.namespaceURI, tag);
}

function update(node, key, child) {
  const before = described.get(node)?.attributes;
  described.set(node, { key, attributes: child.attributes });
  if (!child.tag) {
    if (node.data !== String(child)) node.data = child;
    return;
  }
  render(node, child.children);
  for (const name of Object.keys({ ...before, ...child.attributes })) {
    const value = child.attributes[name];
    // Once drawn, it is the reader who opens and closes.
    if (name === "open" && before) continue;
    if (name === "value" && child.tag === "select") {
      if (node.value !== value) node.value = value;
    } else if (value !== before?.[name]) set(node, name, value);
  }
}

function set(element, name, value) {
  if (name.startsWith("on")) element[name] = value;
  // The page's policy forbids the attribute.
  else if (name === "style") element.style.cssText = value ?? "";
  else if (value == null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}
