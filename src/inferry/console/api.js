// Sends requests to the server, with the key.

import { parse } from "./json.js";

const KEY_ITEM = `inferry-key:${location.pathname}`;
const TIMEOUT_MS = 5000;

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

/** The options are those of `fetch`, and `token`, which is sent in place of the stored key. */
export async function request(path, { token = key.get(), ...options } = {}) {
  // With this header, a 401 does not open the browser's own password dialog.
  const headers = { "x-requested-with": "fetch", ...(token && { authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // An error from a proxy may not be JSON.
  throw new HttpError(response.status, String(body?.error ?? response.statusText));
}

export const get = (path, token) => request(path, { token, signal: AbortSignal.timeout(TIMEOUT_MS) });

const post = (path, body, signal) => request(path, { method: "POST", body, signal });

const modelPath = (...parts) => `models/${parts.map(encodeURIComponent).join("/")}`;

export const fetchState = async (query, token) =>
  (await get(`console/state?${new URLSearchParams(query)}`, token)).json();

/** The readiness probe needs no key. */
export const isReady = () => get("v2/health/ready").then(Boolean, () => false);

export const loadModel = (model) => post(`console/${modelPath(model)}`);

export const fetchMethods = async (model, version) =>
  parse(await (await get(`console/${modelPath(model, version)}`)).text());

export const convertImage = async (model, image) =>
  (await post(`console/previews/${encodeURIComponent(model)}`, image)).blob();

export async function scoreFile(model, version, file, options, signal) {
  const response = await post(`console/${modelPath(model, version, "score")}?${options}`, file, signal);
  return parse(await response.text());
}

export const manage = (model, operation, fields = {}) =>
  post(`admin/v1/${modelPath(model, operation)}`, JSON.stringify(fields));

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
