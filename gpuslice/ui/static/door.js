// Signing in and out, and the choice of a namespace for those who do not see the whole cluster.

import { h, render } from "./dom.js";
import { askNow, refusalIn, send } from "./feed.js";
import { sentence } from "./format.js";
import { NO_FILTERS, go, linkTo } from "./link.js";

export function signInForm(why) {
  const heading = h("h2", null, "Sign in");
  if (!isSecureContext) {
    const unsafe = "Your token would travel in clear here. Open this page by its https:// address.";
    return h("div.box.door", null, heading, h("p", null, unsafe));
  }
  const way = (title, command) => [h("dt", null, title), h("dd", null, h("code", null, command))];
  return h(
    "form.box.door",
    { onsubmit: signIn },
    heading,
    h("p", null, "Paste a token of this cluster. You will see what its rights let you see."),
    h("label", { for: "token" }, "Token"),
    h("input", { id: "token", type: "password", autocomplete: "off", required: true }),
    h("p.bad", { id: "refusal", role: "alert" }, why && sentence(why)),
    h("button.chip.main", null, "Sign in"),
    h(
      "dl.quiet",
      null,
      way("For a ServiceAccount", "kubectl -n NAMESPACE create token NAME"),
      way("If your kubeconfig has a token", "kubectl config view --minify --raw | grep token:"),
      h("dt", null, "If it has a login plugin, run that, and paste its status.token."),
    ),
  );
}

async function signIn(event) {
  event.preventDefault();
  const { token } = event.target.elements;
  const response = await send("session", {}, { method: "POST", body: token.value }).catch(() => {});
  if (response?.ok) return location.reload();
  const why = (response && (await refusalIn(response))) || "the page's server did not answer";
  render(document.getElementById("refusal"), sentence(why));
  token.select();
}

export function account({ name, canSignOut } = {}) {
  const onclick = () => send("session", {}, { method: "DELETE" }).then(askNow, askNow);
  return [
    name && h("span", { title: name }, name.replace(/^system:serviceaccount:(.*):/, "$1/")),
    canSignOut && h("button.chip", { type: "button", onclick }, "Sign out"),
  ];
}

export const enter = (namespace) => go(linkTo({ ...NO_FILTERS, card: "", all: "", namespace }));

export function namespaceForm({ refusal, namespaces }) {
  const onsubmit = (event) => {
    event.preventDefault();
    enter(event.target.elements.named.value.trim().toLowerCase());
  };
  const link = (it) => h("a.chip", { key: it, href: linkTo({ ...NO_FILTERS, namespace: it }) }, it);
  return h(
    "form.box.door",
    { key: "namespace", onsubmit },
    h("h2", null, "Choose a namespace"),
    h("p", null, sentence(refusal)),
    namespaces.length > 0 && h("div.filters", null, namespaces.map(link)),
    h("label", { for: "named" }, "Namespace"),
    h("input", { id: "named", autocapitalize: "off", spellcheck: "false", required: true }),
    h("button.chip.main", null, "Open"),
  );
}
