// The list of jobs. A job's errors, skips and single ranks are asked for apart, and only while they are on show.

import { get } from "./api.js";
import { $, counted, h, keyed, refresh, visible, whole } from "./dom.js";
import { chart } from "./jobs/chart.js";
import { loaderRow, rankTable, statePill } from "./jobs/loaders.js";
import { errorList, skipList } from "./jobs/problems.js";

const PAUSE_SECONDS = 10; // Without a batch, from which a job that is training is said to pause.
const UNREPORTED = "Has not reported: figures are of what was sent, ahead of the loop";

const opened = new Set(); // "ID skips" and "ID ranks".
const parts = new Map(); // By the same names and "ID errors": { version, answer }.
let latest = null; // { listing, newest }

/** `signal` ends the requests of a poll that has taken too long. */
export async function showJobs(newest, signal) {
  const listing = await get("v1/jobs", {}, signal);
  await Promise.all(listing.jobs.map((job) => fetchParts(job, signal)));
  const ids = new Set(listing.jobs.map((job) => job.id));
  for (const names of [opened, parts]) {
    for (const name of names.keys()) if (!ids.has(name.split(" ")[0])) names.delete(name);
  }
  latest = { listing, newest };
  draw();
}

function fetchParts(job, signal) {
  async function fetchPart(kind, path, version) {
    const name = `${job.id} ${kind}`;
    if (parts.get(name)?.version === version) return;
    try {
      parts.set(name, { version, answer: await get(`v1/jobs/${job.id}${path}`, {}, signal) });
    } catch (error) {
      if (signal?.aborted || error.mayPass) throw error; // Otherwise the job has gone since it was listed.
    }
  }
  const isOpen = (kind) => opened.has(`${job.id} ${kind}`);
  return Promise.all([
    job.errors && fetchPart("errors", "/errors", job.errors),
    // The last of a job's skips may be reported after their count.
    isOpen("skips") && fetchPart("skips", "/skips", parts.get(`${job.id} skips`)?.answer.unlisted ? NaN : job.skipped),
    isOpen("ranks") && fetchPart("ranks", "", NaN),
  ]);
}

function draw() {
  const { listing, newest } = latest;
  const more = Object.values(listing.states).reduce((sum, count) => sum + count, 0) - listing.jobs.length;
  refresh(
    $("job-list"),
    listing.jobs.map((job) => keyed(job.id, card(job, newest))),
    !listing.jobs.length && h("p.muted", "No trainer has connected. A job appears here once its first loop begins."),
    more > 0 && h("p.muted", `and ${counted(more, "more job")}`),
  );
}

function card(job, newest) {
  const part = (kind) => parts.get(`${job.id} ${kind}`)?.answer;
  const unlisted = job.loader_count - job.loaders.length;
  const skipped = `${whole(job.skipped)} skipped${job.reported ? "" : " in what was sent"}`;
  const all = unlisted ? `The latest ${job.loader_count} loaders` : "Each rank";
  const hasRanks = unlisted > 0 || job.loaders.some((loader) => loader.world_size > 1);
  return h(
    "article.job",
    h(
      "div.job-head",
      h(
        "div.line",
        statePill(job.state),
        h("b.job-name", visible(job.name)),
        h("span.muted", visible(job.host), job.hosts > 1 && ` and ${counted(job.hosts - 1, "other host")}`),
        timing(job),
        !job.reported && keyed("sent", h("span.warn", UNREPORTED)),
      ),
      chart(job),
    ),
    job.loaders.map((loader) => keyed(loader.key, loaderRow(job, loader, newest))),
    job.errors > 0 && errorList(job, part("errors") ?? []),
    job.skipped > 0 && folded(job, "skips", h("span.pill.warn", skipped), () => skipList(part("skips"))),
    hasRanks && folded(job, "ranks", h("span.muted", all), () => rankTable(part("ranks"))),
  );
}

function folded(job, kind, title, contents) {
  const name = `${job.id} ${kind}`;
  async function ontoggle(event) {
    if (!event.target.open) return opened.delete(name);
    opened.add(name);
    await fetchParts(job).catch(() => {}); // The next poll tries again, and says what is wrong.
    draw();
  }
  const body = parts.has(name) ? contents() : h("p.muted", "Loading");
  return keyed(kind, h(`details.job-${kind}`, { ontoggle }, h("summary", title), body));
}

function timing({ state, reported, created, silent_seconds: silent, seconds_since_batch: paused }) {
  if (state !== "training") {
    const isUnknown = reported && ["finished", "stopped"].includes(state);
    const notes = [state === "stopped" && "in mid-loop", isUnknown && "no error seen, exit code unknown"];
    return h("span.muted", [...notes, `last heard ${duration(silent)} ago`].filter(Boolean).join(" · "));
  }
  const pause = paused >= PAUSE_SECONDS && h("span.warn", ` · no batch for ${duration(paused)}`);
  return h("span.muted", `since ${new Date(1000 * created).toLocaleTimeString()}`, pause);
}

function duration(seconds) {
  if (seconds < 120) return `${whole(seconds)} s`;
  return seconds < 7200 ? `${whole(seconds / 60)} min` : `${whole(seconds / 3600)} h`;
}
