// A job's loaders and their ranks: how far each has come, how fast, and what holds it back.

import { get, link } from "./api.js";
import { bar, bytes, counted, fact, h, keyed, percent, rate, visible, whole } from "./dom.js";
import { listed } from "./literals.js";

const STATES = {
  training: ["good", "Its loaders are open, and it reports."],
  finished: ["muted", "It has closed its loaders, or its script has ended."],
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
  const heard = Object.values(loader.states).reduce((sum, count) => sum + count, 0);
  const where = { dataset: loader.dataset, ...variantOf(loader), job: loader.world_size > 1 ? job.id : null, session: loader.session };
  return h(
    "div.loader",
    h(
      "div.loader-data",
      h("b", visible(loader.dataset)),
      loader.world_size > 1 && h("span.muted", ` ${heard < loader.world_size ? `${whole(heard)} of ` : ""}${counted(loader.world_size, "rank")}`),
      job.state === "training" && !loader.looping && keyed("rest", h("span.muted", loader.states.training ? " between loops" : " ended")),
      loader.code !== newest && keyed("code", h("span.pill.warn", "earlier code")),
      params && h("code.params.muted.clip", { title: params }, params),
    ),
    h("div.loader-place", bar(loader.steps ? loader.step / loader.steps : 0), place(job, loader, where)),
    h(
      "div.loader-rate",
      throughput(job, loader, Boolean(loader.states.training)),
      h("div.muted", `${rate(loader.batches_per_second)} batches/s · ${bytes(loader.bytes_per_second)}/s`),
      loader.shared > 0 && h("div.good", { title: "Batches that were computed for another job" }, `${whole(loader.shared)} shared`),
    ),
    h("div.loader-wait", waiting(loader), loader.slowest && slowest(loader.slowest)),
    stepForm(loader, where),
  );
}

function place(job, { epoch, step, steps, batches }, where) {
  const count = `${whole(step)} / ${steps === null ? "?" : whole(steps)}${job.reported ? "" : " sent"}`;
  const title = `Show the last batch ${job.reported ? "taken" : "sent"}, step ${step - 1}`;
  const hasBatch = batches > 0 && step > 0;
  const href = link({ ...where, epoch, step: hasBatch ? step - 1 : step });
  return [h("a", { href, title: hasBatch ? title : "Show the next batch" }, `epoch ${epoch}`), h("span", " · ", h("span.taken", count))];
}

const throughput = (job, { samples_per_second: samples }, isLive) =>
  fact(rate(samples), `samples/s${job.reported ? (isLive ? "" : " on average") : " sent"}`);

function waiting({ bottleneck, wait_share: share }) {
  if (!bottleneck) return null;
  const [kind, name, title] = BOTTLENECKS[bottleneck];
  return h("span", h("span.muted", "bottleneck "), h(`span.pill.bottleneck.${kind}`, { title }, name), h("span.muted", ` waits ${percent(share)}`));
}

function slowest({ rank, host, why, wait_share: share }) {
  const reason = { failed: "has failed", lost: "is lost", behind: "is behind", waits: `waits ${percent(share)}` }[why];
  return h(`div.slowest.${why === "waits" ? "muted" : "warn"}`, `slowest: rank ${rank} on ${visible(host)}, which ${reason}`);
}

/** Another epoch or step may have been read with other parameters or code, which only the server knows. */
function stepForm(loader, where) {
  const number = (name, fallback) =>
    h("label.muted", `${name} `, h("input", { name, placeholder: fallback, inputMode: "numeric", pattern: "[0-9,]*", autocomplete: "off" }));
  async function onsubmit(event) {
    event.preventDefault();
    const [epoch, step] = [...event.target.querySelectorAll("input")].map((input) => input.value.replaceAll(",", "") || input.placeholder);
    const read = await get(`v1/sessions/${loader.session}/settings`, { epoch, step }).catch(() => loader); // The batch's page says why.
    location.hash = link({ ...where, ...variantOf(read), epoch, step });
  }
  return h("form.loader-step", { onsubmit }, number("epoch", loader.epoch), number("step", Math.max(0, loader.step - 1)), h("button", "Open"));
}

export function rankTable(job) {
  const rows = job.loaders.flatMap(({ dataset, ranks }) =>
    ranks.map((one) =>
      keyed(
        one.session,
        h(
          "div.rank",
          h("span", statePill(one.state), ` ${visible(dataset)}, rank ${one.rank} `, h("span.muted", visible(one.host))),
          h("span", place(job, one, { dataset, ...variantOf(one), session: one.session })),
          h("span", throughput(job, one, one.state === "training")),
          h("span", waiting(one)),
        ),
      ),
    ),
  );
  return h("div.ranks", rows);
}
