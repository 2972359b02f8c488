// Shows the server's metrics and OpenAPI document. A link cannot carry a key, so with a key the page fetches them.

import { get } from "./api.js";
import { byId, setText } from "./dom.js";
import { parse, pretty } from "./json.js";
import { hrefOf } from "./location.js";

const DOCUMENTS = new Map([
  ["metrics", { title: "Metrics", link: "metrics-link", format: (text) => text }],
  ["openapi.json", { title: "OpenAPI", link: "openapi-link", format: (text) => pretty(parse(text)) }],
]);

let shownPath = "";

export function link({ needs_key }) {
  for (const [path, each] of DOCUMENTS) byId(each.link).setAttribute("href", needs_key ? hrefOf("", path) : path);
}

/** Return whether `path` is a document. It is fetched once, so that it does not change while it is read. */
export function show(path) {
  const found = DOCUMENTS.get(path);
  if (found && path !== shownPath) fill(path, found);
  shownPath = path;
  return Boolean(found);
}

async function fill(path, { title, format }) {
  document.title = `${title} · Inferry`;
  setText(byId("document-title"), title);
  setText(byId("document-text"), "Loading…");
  const text = await get(path)
    .then(async (response) => format(await response.text()))
    .catch((error) => `It could not be read: ${error.message}`);
  if (path === shownPath) setText(byId("document-text"), text);
}
