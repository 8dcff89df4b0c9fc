// A job's loaders and their ranks: how far each has come, how fast, and what holds it back.

import { get, link } from "../api.js";
import { bar, bytes, counted, fact, h, keyed, percent, rate, visible, whole } from "../dom.js";
import { listed } from "../literals.js";

const STATES = {
  training: ["good", "Its loaders are open, and it reports."],
  finished: ["muted", "Its last loop ran to the end, and its loaders are closed or its script has ended."],
  stopped: ["warn", "It ended before the last batch of a loop, as at a step limit, a break or sys.exit."],
  failed: ["bad", "An error has ended it."],
  lost: ["bad", "It has stopped reporting: killed, frozen or cut off."],
  idle: ["muted", "It has asked for nothing lately. It may be busy with batches that it has, or gone."],
};
const BOTTLENECKS = {
  trainer: ["good", "the trainer", "Data is ready when the loop asks for it."],
  workers: ["warn", "the workers", "More workers, or cheaper loading, would help."],
  network: ["warn", "the network", "Batches wait on the server to be sent."],
  unknown: ["muted", "unknown", "The loop waits for data, and this server has made none of it."],
};

export const statePill = (state) => h(`span.pill.state.${STATES[state][0]}`, { title: STATES[state][1] }, state);

/** The variant is named even where it is the default, since the session may go on to another. */
export const variantOf = ({ params_text: params, code }) => ({ params: params || "{}", code });

export function loaderRow(job, loader, newest) {
  const params = visible(listed(loader.params_text));
  const { dataset, session, world_size: ranks } = loader;
  const where = { dataset, ...variantOf(loader), job: ranks > 1 ? job.id : null, session };
  const isLive = Boolean(loader.states.training);
  const rest = job.state === "training" && !loader.looping && (isLive ? " between loops" : " ended");
  const shared = `${whole(loader.shared)} shared`;
  return h(
    "div.loader",
    h(
      "div.loader-data",
      h("b", visible(dataset)),
      ranks > 1 && h("span.muted", rankCounts(loader)),
      rest && keyed("rest", h("span.muted", rest)),
      loader.code !== newest && keyed("code", h("span.pill.warn", "earlier code")),
      params && h("code.params.muted.clip", { title: params }, params),
    ),
    h("div.loader-place", bar(loader.steps ? loader.step / loader.steps : 0), place(job, loader, where)),
    h(
      "div.loader-rate",
      throughput(job, loader, isLive),
      isMeasured(loader) &&
        h("div.muted", `${rate(loader.batches_per_second)} batches/s · ${bytes(loader.bytes_per_second)}/s`),
      loader.shared > 0 && h("div.good", { title: "Batches that were computed for another job" }, shared),
    ),
    h("div.loader-wait", waiting(loader, isLive), slowest(loader)),
    stepForm(loader, where),
  );
}

function rankCounts({ states, world_size: ranks }) {
  const counts = Object.entries(states);
  const heard = counts.reduce((sum, [, count]) => sum + count, 0);
  const each = counts.length > 1 ? `: ${counts.map(([state, count]) => `${whole(count)} ${state}`).join(", ")}` : "";
  return ` ${heard < ranks ? `${whole(heard)} of ` : ""}${counted(ranks, "rank")}${each}`;
}

function place(job, { epoch, step, steps, batches }, where) {
  const count = `${whole(step)} / ${steps === null ? "?" : whole(steps)}${job.reported ? "" : " sent"}`;
  const title = `Show the last batch ${job.reported ? "taken" : "sent"}, step ${step - 1}`;
  const hasBatch = batches > 0 && step > 0;
  const href = link({ ...where, epoch, step: hasBatch ? step - 1 : step });
  const anchor = h("a", { href, title: hasBatch ? title : "Show the next batch" }, `epoch ${epoch}`);
  return [anchor, h("span", " · ", h("span.taken", count))];
}

/** A rate takes two reports. */
const isMeasured = (loader) => loader.samples_per_second !== null;

function throughput(job, loader, isLive) {
  if (!isMeasured(loader)) return keyed("unmeasured", h("span.muted", "not measured yet"));
  return fact(rate(loader.samples_per_second), `samples/s${job.reported ? (isLive ? "" : " on average") : " sent"}`);
}

/** The bottleneck is of all loops, and while they go on the share is of the last seconds. */
function waiting({ bottleneck, wait_share: share }, isLive) {
  if (!bottleneck) return null;
  const [kind, name, title] = BOTTLENECKS[bottleneck];
  const pill = h(`span.pill.bottleneck.${kind}`, { title }, name);
  const waits = h("span.muted.waits", `waits ${percent(share)}${isLive ? " now" : ""}`);
  return h("span", h("span.muted", "bottleneck "), pill, " ", waits);
}

function slowest({ slowest, states, wait_share: longest }) {
  const isKnown = states.training > 1 && longest !== null;
  if (!slowest) return isKnown && h("div.slowest.muted", "no rank is behind or waits for data");
  const { rank, host, why, wait_share: share } = slowest;
  const which = `rank ${rank} on ${visible(host)}`;
  // A rank may fail because another was killed, so it is not called the slowest.
  const text = {
    failed: `first to fail: ${which}`,
    lost: `first to be lost: ${which}`,
    behind: `slowest: ${which}, which is behind`,
    waits: `slowest: ${which}, which waits ${percent(share)}`,
  }[why];
  return h(`div.slowest.${why === "waits" ? "muted" : "warn"}`, text);
}

/** Another epoch or step may have been read with other parameters or code, which only the server knows. */
function stepForm(loader, where) {
  const digits = { inputMode: "numeric", pattern: "[0-9,]*", autocomplete: "off" };
  const number = (name, placeholder) => h("label.muted", `${name} `, h("input", { name, placeholder, ...digits }));
  async function onsubmit(event) {
    event.preventDefault();
    const inputs = [...event.target.querySelectorAll("input")];
    const [epoch, step] = inputs.map((input) => input.value.replaceAll(",", "") || input.placeholder);
    // After a refusal, the batch's page says why.
    const read = await get(`v1/sessions/${loader.session}/settings`, { epoch, step }).catch(() => loader);
    location.hash = link({ ...where, ...variantOf(read), epoch, step });
  }
  const fields = [number("epoch", loader.epoch), number("step", Math.max(0, loader.step - 1))];
  return h("form.loader-step", { onsubmit }, fields, h("button", "Open"));
}

export function rankTable(job) {
  const host = (rank) => h("span.muted", visible(rank.host));
  const rows = job.loaders.flatMap(({ dataset, ranks }) =>
    ranks.map((one) =>
      keyed(
        one.session,
        h(
          "div.rank",
          h("span", statePill(one.state), ` ${visible(dataset)}, rank ${one.rank} `, host(one)),
          h("span", place(job, one, { dataset, ...variantOf(one), session: one.session })),
          h("span", throughput(job, one, one.state === "training")),
          h("span", waiting(one, one.state === "training")),
        ),
      ),
    ),
  );
  return h("div.ranks", rows);
}
