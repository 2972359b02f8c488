// Sends requests to the server, with the API key.

import { parse } from "./json.js";

const KEY_ITEM = `inferry-key:${location.pathname}`;
const PATIENCE_MS = 5000;

export const key = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (value) => sessionStorage.setItem(KEY_ITEM, value),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** An error that a stream reported after it had begun, too late for an HTTP status. */
export class StreamError extends Error {}

export async function request(path, options) {
  // With this header, a 401 does not open the browser's own password dialog.
  const headers = { "x-requested-with": "fetch", ...(key.get() && { authorization: `Bearer ${key.get()}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // An error from a proxy may not be JSON.
  throw new HttpError(response.status, String(body?.error ?? response.statusText));
}

const get = (path) => request(path, { signal: AbortSignal.timeout(PATIENCE_MS) });

export const fetchState = async () => (await get("console/state")).json();

export const loadModel = (model) => request(`console/models/${encodeURIComponent(model)}`, { method: "POST" });

export async function fetchMethods(model, version) {
  const response = await get(`console/models/${encodeURIComponent(model)}/${encodeURIComponent(version)}`);
  return parse(await response.text());
}

/** Yield the data of each server-sent event as it arrives. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = parse(line.slice("data:".length));
      if (!("model_name" in data)) throw new StreamError(data.error);
      yield data;
    }
  }
}
