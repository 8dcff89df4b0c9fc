// The loop that keeps the live parts fresh, and what the page says while the server does not answer.

import { awaitsToken, withoutRetries } from "./api.js";
import { $, fill, h, visible } from "./dom.js";

const POLL_MILLISECONDS = 2000;
const LATE_MILLISECONDS = 3000; // A stopped server keeps its connections open, so only the clock tells.
const GIVE_UP_MILLISECONDS = 15_000;
let answered = null; // When a poll last came back whole.

/** Calls `update(signal, wasLost)` for ever. `wasLost` says that the poll before it failed. */
export async function keepPolling(update, wasLost = false) {
  let lost = wasLost;
  if (!document.hidden || !answered) {
    const polling = new AbortController();
    const watch = watchOver(polling);
    try {
      await update(withoutRetries(polling.signal), wasLost);
      [lost, answered] = [false, new Date()];
      showOutage(null);
    } catch (error) {
      lost = true;
      showOutage(error.message);
    }
    clearInterval(watch);
  }
  setTimeout(keepPolling, POLL_MILLISECONDS, update, lost);
}

function watchOver(polling) {
  let began = performance.now();
  return setInterval(() => {
    if (awaitsToken()) began = performance.now();
    const [waited, message] = [performance.now() - began, "The server does not answer."];
    if (waited > LATE_MILLISECONDS && $("outage").hidden) showOutage(message);
    if (waited > GIVE_UP_MILLISECONDS) polling.abort(new Error(message));
  }, 250);
}

function showOutage(message) {
  const age = answered && `The figures below are old: they are from ${answered.toLocaleTimeString()}.`;
  const text = message ? [visible(message), "Trying again.", age].filter(Boolean).join(" ") : "";
  if ($("outage").textContent !== text) fill($("outage"), text); // A screen reader announces each change.
  $("outage").hidden = !message;
  document.body.classList.toggle("outdated", Boolean(message));
  if (message) fill($("server"), h("span.dot.bad"), h("span.bad", "No answer"));
}
