// Requests, the token, and the page's place. URLs are relative, so the page works under any path prefix.

import { $ } from "./dom.js";

const TOKEN_KEY = `batchwire token ${location.pathname}`;
let token = stored((storage) => storage.getItem(TOKEN_KEY));
let asking = null;
const RETRY_MILLISECONDS = [500, 1500, 3000]; // After a longer outage, the poll has the page drawn again.
const PASSING = [408, 429, 502, 503, 504];
const triedOnce = new WeakSet();

function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // Storage is blocked, so the token lasts until a reload.
  }
}

/** Shows the form, and settles once a token has been typed. Requests that are refused together share one asking. */
function askForToken() {
  asking ??= new Promise((resolve) => {
    $("refused").hidden = !token;
    $("login").hidden = false;
    document.querySelector("main").hidden = true;
    $("token").focus();
    $("login").onsubmit = (event) => {
      event.preventDefault();
      token = $("token")
        .value.trim()
        .replace(/[^ -~]/g, "?"); // A header holds only ASCII, and so does a token.
      $("token").value = "";
      stored((storage) => storage.setItem(TOKEN_KEY, token));
      asking = null;
      resolve();
    };
  });
  return asking;
}

/** An int64 past 2^53 would be rounded, so it stays as its digits where the browser can tell them. */
const exactly = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? context.source : value;

export const hasToken = () => Boolean(token);
export const awaitsToken = () => asking !== null;

/** The same signal, whose requests are now never repeated. A poll must learn of every failure. */
export const withoutRetries = (signal) => (triedOnce.add(signal), signal);

/** Without the values that were left empty. */
export const filled = (values) =>
  Object.fromEntries(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));

export function get(path, query = {}, signal = undefined) {
  const search = new URLSearchParams(filled(query)).toString();
  return request(search ? `${path}?${search}` : path, { signal });
}

/** The body is JSON text. */
export const post = (path, body, signal) =>
  request(path, { method: "POST", body, signal }, { "Content-Type": "application/json" });

async function request(url, options, more = {}) {
  for (const wait of triedOnce.has(options.signal) ? [] : RETRY_MILLISECONDS) {
    try {
      return await attempt(url, options, more);
    } catch (error) {
      if (!error.mayPass) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, wait));
  }
  return attempt(url, options, more);
}

const failure = (message, mayPass) => Object.assign(new Error(message), { mayPass });

async function exchange(url, options) {
  try {
    const response = await fetch(url, options);
    return [response, await response.text()];
  } catch (error) {
    throw options.signal?.aborted ? error : failure("The server does not answer.", true);
  }
}

async function attempt(url, options, more) {
  for (;;) {
    const sent = token;
    const headers = { Accept: "application/json", ...more, ...(sent && { Authorization: `Bearer ${sent}` }) };
    const [response, text] = await exchange(url, { ...options, headers, cache: "no-store" });
    if (response.status === 401) {
      if (sent === token) await askForToken();
      continue;
    }
    if (!asking) {
      $("login").hidden = true;
      document.querySelector("main").hidden = false;
    }
    if (response.ok) return JSON.parse(text, exactly);
    const json = response.headers.get("content-type")?.includes("json");
    const message = (json && JSON.parse(text).message) || `The answer was ${response.status} ${response.statusText}.`;
    throw failure(message, PASSING.includes(response.status));
  }
}

export const datasetPath = (name) => `v1/datasets/${encodeURIComponent(name)}`;

/** All that a link needs is after the #, and the token is never there. */
export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const link = (values) => `#${new URLSearchParams(filled(values))}`;
