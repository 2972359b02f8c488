// The page's address: `#MODEL`, `#MODEL/VERSION`, or `#/PATH` for a document of the server, such as its metrics.

const hashOf = (...parts) => `#${parts.map(encodeURIComponent).join("/")}`;

/** Return `{ model, version, path }`. A part that is absent is empty. */
export function readHash() {
  try {
    const [model, second = ""] = location.hash.slice(1).split("/").map(decodeURIComponent);
    return { model, version: model && second, path: model ? "" : second };
  } catch {
    return { model: "", version: "", path: "" };
  }
}

/** Return the address of a link. A bare hash would be resolved against `<base>`, and so could reload the page. */
export const hrefOf = (...parts) => new URL(hashOf(...parts), location.href).href;
