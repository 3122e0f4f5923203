// Requests to the server. URLs are relative, because the service may be mounted under a prefix.

import { state } from "./state.js";

const READ_TIMEOUT_MS = 15_000;

/** `status` is 0 if the answer did not come from Polyrank: there was none, or it was a proxy's. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** Holds one request at a time, so that a late answer cannot overwrite a newer one. */
export class Latest {
  #controller = new AbortController();

  /** Aborts the request before, and returns the signal for the next. */
  start() {
    this.abort();
    this.#controller = new AbortController();
    return this.#controller.signal;
  }

  abort() {
    this.#controller.abort();
  }
}

export function adapterPath(name) {
  // A browser resolves these two as path segments, however they are escaped.
  if (name === "." || name === "..") throw new ApiError(`A browser cannot address the name “${name}”.`);
  return `v1/adapters/${encodeURIComponent(name)}`;
}

/** `fetch` takes a header as one character for each byte, and throws on any other text. */
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text.replace(/[\0\r\n]/g, " ")));

const foreignAnswer = (response) => new ApiError(`Something else answered in its place, with HTTP ${response.status}.`);

function asApiError(error) {
  if (error instanceof ApiError) return error;
  return new ApiError(error.name === "TimeoutError" ? "No answer came in time." : "The connection to the server failed.");
}

async function send(path, { method, json, body, signal, tenant = state.tenant }) {
  const headers = {};
  if (state.key) headers.Authorization = `Bearer ${asHeader(state.key)}`;
  if (tenant) headers["x-polyrank-tenant"] = asHeader(tenant);
  if (json) headers["Content-Type"] = "application/json";
  // With the cache on, a browser holds a request until an earlier one for the same URL ends.
  const response = await fetch(path, { method, headers, signal, cache: "no-store", body: body ?? JSON.stringify(json) });
  if (response.ok) return response;
  const cause = (await response.json().catch(() => null))?.error?.message;
  throw cause ? new ApiError(cause, response.status) : foreignAnswer(response);
}

/** The JSON answer to a request. Throws only `ApiError`. */
export async function call(path, options) {
  try {
    const response = await send(path, options);
    if (!response.headers.get("content-type")?.includes("json")) throw foreignAnswer(response);
    return await response.json();
  } catch (error) {
    throw asApiError(error);
  }
}

/** A GET with a time limit, so that a frozen server does not use up the browser's connections. */
export function read(path, { signal, ...options }) {
  return call(path, { ...options, signal: AbortSignal.any([signal, AbortSignal.timeout(READ_TIMEOUT_MS)]) });
}

/** Yields a stream's server-sent events, in the batches in which they arrive. Throws only `ApiError`. */
export async function* events(path, options) {
  try {
    const reader = (await send(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", part; !(part = await reader.read()).done; ) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      const data = lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length).trim());
      yield data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    }
  } catch (error) {
    throw asApiError(error);
  }
}

/** Why a change failed, in words for the user of this page. */
export function explain(error) {
  if (error.status === 401) return "This needs an admin key. Enter it with the Key button at the top of the page.";
  return error.status ? error.message : `${error.message} Check whether the change was made.`;
}
