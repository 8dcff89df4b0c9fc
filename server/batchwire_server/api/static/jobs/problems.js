// A job's errors and skipped samples, each of which opens to its traceback.

import { link } from "../api.js";
import { counted, h, keyed, problem, visible, whole } from "../dom.js";
import { variantOf } from "./loaders.js";

const HEADLINE_CHARACTERS = 200;

function headline(text) {
  const line = text.split("\n")[0];
  return visible(line.length > HEADLINE_CHARACTERS ? `${line.slice(0, HEADLINE_CHARACTERS)}…` : line);
}

const times = (count) => count > 1 && h("span.muted", ` · ${whole(count)} times`);
const more = (count, kind) =>
  count > 0 && h("p.muted", `and ${counted(count, `more ${kind}`)}, counted and not listed`);

export function errorList(job, errors) {
  const hasRanks = job.loaders.some((loader) => loader.world_size > 1);
  const unlisted = job.errors - errors.reduce((sum, error) => sum + error.count, 0);
  const items = errors.map(({ number, time, message, rank, count }) => {
    const when = `${new Date(1000 * time).toLocaleTimeString()}${hasRanks ? `, rank ${rank}` : ""} `;
    const summary = h("summary", h("span.pill.bad", "error"), h("span.muted", when), headline(message), times(count));
    return keyed(number, h("details.job-error", summary, problem(message)));
  });
  return keyed("errors", h("div", items, errors.length > 0 && more(unlisted, "error")));
}

export const skipList = ({ skips, unlisted }) => h("div.skips", skips.map(skip), more(unlisted, "skip"));

/** The server keeps their order, and only adds to the end. */
function skip(one) {
  const { dataset, index, reason, traceback, session, epoch, step } = one;
  const variant = { dataset, ...variantOf(one) };
  const why = reason || "was skipped on another replica, or before a restart, so the reason is not here.";
  const sample = () => h("a", { href: link({ ...variant, sample: index }) }, `sample ${index}`);
  const batch = link({ ...variant, session, epoch, step });
  return h(
    "details.job-skip",
    h(
      "summary",
      h("span.muted", `${visible(dataset)} `),
      index !== null ? sample() : epoch !== null && "a sample",
      ` ${headline(why)}`,
      times(one.count),
    ),
    problem(traceback || why),
    step !== null && h("p", h("a", { href: batch }, `The latest batch without it: epoch ${epoch}, step ${step}`)),
  );
}
