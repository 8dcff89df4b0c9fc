// The live parts: the server's state, and each trainer's.

import { get, link } from "./api.js";
import { $, bar, bytes, counted, fact, fill, h, percent, plural, problem, rate, refresh, visible, whole } from "./dom.js";
import { listed } from "./literals.js";

const MOST_SESSIONS = 64;
const MOST_PROBLEMS = 8;
const IDLE_SECONDS = 10; // Small batches are sent far ahead, so a busy trainer may have no stream open for a while.
const idle = (session) => session.idle_seconds > IDLE_SECONDS || !(session.waiting_for || session.totals.batches);
let shownProblems = "";

/** `signal` ends the requests of a poll that has taken too long. */
export async function showJobs(newest, signal) {
  const sessions = await get("v1/sessions", {}, signal);
  const ordered = sessions.toSorted((one, other) => idle(one) - idle(other) || one.created - other.created);
  const headings = ["trainer", "dataset", "sent", "throughput", "waiting for", "shared", "skipped", "errors"];
  refresh(
    $("job-list"),
    sessions.length
      ? h(
          "table",
          h("thead", h("tr", headings.map((name, place) => h(place > 4 ? "th.number" : "th", name)))),
          h("tbody", ordered.slice(0, MOST_SESSIONS).map((session) => row(session, newest))),
        )
      : h("p.muted", "No trainer is connected. Each RemoteLoader appears here once its loop begins."),
    sessions.length > MOST_SESSIONS && h("p.muted", `and ${whole(sessions.length - MOST_SESSIONS)} more`),
  );
  showProblems(sessions);
}

function row(session, newest) {
  const { settings, rates, totals, steps } = session;
  const step = Math.max(0, session.step - 1);
  // The variant is named even where it is the default, since the session may go on to another.
  const variant = { params: session.params_text || "{}", code: session.code };
  const params = visible(listed(session.params_text));
  const last = link({ dataset: session.dataset, ...variant, session: session.id, epoch: session.epoch, step });
  const count = (number, kind) => h(`td.number.${number ? kind : "muted"}`, whole(number));
  return h(
    "tr",
    h("td", h("code", session.id), h("span.muted", ` ${visible(session.client)}`)),
    h(
      "td",
      session.dataset,
      settings.world_size > 1 && h("span.muted", ` rank ${settings.rank}/${settings.world_size}`),
      session.code !== newest && [" ", h("span.pill.warn", "earlier code")],
      params && h("code.params.muted.clip", { title: params }, params),
    ),
    h(
      "td",
      bar(steps ? session.step / steps : 0),
      h("a", { href: last, title: "Show the last batch sent" }, `epoch ${session.epoch}`),
      h("span.muted", ` · ${whole(session.step)} / ${steps === null ? "?" : whole(steps)}`),
    ),
    h("td", fact(rate(rates.batches), "batches/s"), h("span.muted", ` · ${bytes(rates.bytes)}/s`)),
    h("td", waiting(session)),
    h(
      `td.number.${totals.shared ? "good" : "muted"}`,
      { title: "Batches that were computed for another job" },
      whole(totals.shared),
    ),
    count(totals.skipped, "warn"),
    count(totals.errors, "bad"),
  );
}

/** Over the last seconds, since the side that is waited for changes with every batch. */
function waiting(session) {
  if (idle(session)) return h("span.pill.muted", `idle for ${whole(session.idle_seconds)} s`);
  const share = Math.min(1, session.rates.workers_seconds);
  return share < 0.5
    ? h("span.pill.good", { title: "Batches are ready, and wait for the trainer or the network." }, `the trainer · ${percent(1 - share)}`)
    : h("span.pill.warn", { title: "More workers, or cheaper loading, would help." }, `the workers · ${percent(share)}`);
}

function showProblems(sessions) {
  const errors = sessions
    .flatMap((session) => session.errors.map((error) => ({ ...error, id: session.id })))
    .sort((one, other) => other.time - one.time)
    .slice(0, MOST_PROBLEMS);
  // Every epoch skips the same samples again, so each is listed once.
  const skips = new Map(
    sessions.flatMap(({ dataset, skipped }) => skipped.map((one) => [`${dataset} ${one.index}`, { ...one, dataset }])),
  );
  const skipped = [...skips.values()].slice(-MOST_PROBLEMS);
  const signature = JSON.stringify([errors, skipped]);
  if (signature === shownProblems) return; // Drawing again would close an error that is being read.
  shownProblems = signature;
  fill(
    $("job-problems"),
    errors.map(({ time, id, message }) =>
      h(
        "details",
        h(
          "summary",
          h("span.pill.bad", "error"),
          h("span.muted", `${new Date(1000 * time).toLocaleTimeString()} ${id} `),
          visible(message.split("\n")[0]),
        ),
        problem(message),
      ),
    ),
    skipped.map(({ dataset, index, reason }) =>
      h(
        "p",
        { title: reason },
        h("span.pill.warn", "skipped"),
        h("span.muted", `${dataset} `),
        index < 0 ? visible(reason) : `sample ${index} ${visible(reason)}`,
      ),
    ),
    skips.size > skipped.length && h("p.muted", `and ${counted(skips.size - skipped.length, "more recent skip")}`),
  );
}
