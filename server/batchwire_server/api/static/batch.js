// The card below a dataset's facts: one batch, or one sample with the steps that hold it.

import { datasetPath, filled, get, link, place } from "./api.js";
import { ASSUMED, clearRanks, jobOf, onRank, showRanks } from "./batch/ranks.js";
import { sampleList, showSteps } from "./batch/samples.js";
import { chosen, fillForm, linkFrom, settingsOf, valuesOf } from "./batch/settings.js";
import { showBatchSnippets, showSampleSnippets } from "./batch/snippets.js";
import { settingsOfSession } from "./choice.js";
import { copies } from "./clipboard.js";
import { $, fact, fill, h, percent, plural, problem, visible, whole } from "./dom.js";
import { fieldViews } from "./fields.js";
import { guessMark } from "./fields/parts.js";

const LIMITS = [2 ** 13, 2 ** 15, 2 ** 17]; // Values of each field: at first, and after each "Show more".
const PARTS = ["batch-samples", "batch-fields"]; // They stay, dimmed, while another batch of the same data loads.
let loading = null;
let current = null; // The link's values.
let shown = null; // The dataset.
let revealed = null;

export function showBatch(dataset, variant, here) {
  const { batch_size: size, shuffle, sampler } = dataset.defaults;
  const given = valuesOf(here);
  const subject = ({ dataset: name, params, code, sample }) => link({ name, params, code, isSample: sample && "yes" });
  const values = { dataset: dataset.name, ...filled(variant), ...given };
  if (!Object.keys(given).length) {
    // A bare dataset's default is batches of one, which show nothing. The link says so, to mean the same everywhere.
    // An iterable dataset refuses to be shuffled.
    if (size === 1 && !shuffle && !sampler)
      Object.assign(values, { batch_size: "32" }, !dataset.streamed && { shuffle: "true" });
    if (link(values) !== link(place())) history.replaceState(null, "", link(values));
  }
  if (current && subject(values) !== subject(current)) clearBatch();
  [current, shown] = [values, dataset];
  $("batch").inert = false;
  fillForm(dataset, values);
  load();
  reveal(values);
}

/** A link to a sample or into a job is followed far from this card's heading. Another rank's line is already in it. */
function reveal({ dataset, sample, session, job, epoch, step }) {
  const [before, { top }] = [revealed, $("batch").getBoundingClientRect()];
  revealed = (sample || session) && link({ dataset, sample, of: job ?? session, epoch, step });
  $("contents").classList.toggle("revealed", Boolean(revealed));
  if (revealed && revealed !== before && (top < 0 || top > innerHeight / 2)) $("batch").scrollIntoView();
}

/** For when another dataset or variant begins to load. Nothing of the last can then be read or used. */
export function clearBatch() {
  suspend();
  clearRanks();
  for (const id of PARTS) fill($(id));
  current = null;
  $("batch").inert = true;
}

function suspend() {
  loading?.abort();
  $("batch").ariaBusy = "true";
  for (const id of PARTS) $(id).inert = true;
  fill($("batch-facts"), "loading…");
  pointArrows();
  $("snippets").hidden = true;
}

async function load() {
  suspend();
  clearRanks(current);
  const { signal } = (loading = new AbortController());
  const isSample = current.sample !== undefined;
  fill($("batch-title"), isSample ? `Sample ${visible(current.sample)}` : "Batch");
  $("previous").ariaLabel = isSample ? "Previous sample" : "Previous step";
  $("next").ariaLabel = isSample ? "Next sample" : "Next step";
  try {
    await (isSample ? loadSample : loadBatch)(await surroundings(current, signal), signal);
  } catch (error) {
    if (signal.aborted) return;
    fill($("batch-facts"));
    if (!isSample || !error.isOfSample) fill($("batch-samples"));
    fill($("batch-fields"), problem(error.message));
    pointArrows(
      isSample ? "sample" : "step",
      Number(current.sample ?? current.step ?? 0),
      isSample ? shown.size : Infinity,
    );
  }
  if (signal.aborted) return;
  $("batch").ariaBusy = "false";
  for (const id of PARTS) $(id).inert = false;
}

/** What the link leaves to its session and its job. A session moves on, so links from here name its epoch. */
async function surroundings(values, signal) {
  if (!values.session) return { values, worldSize: Number(values.world_size ?? 1), rank: Number(values.rank ?? 0) };
  const [read, job] = await Promise.all([
    settingsOfSession(values, signal),
    values.job && jobOf(values, signal).catch((error) => ({ error })),
  ]);
  signal.throwIfAborted();
  current = { ...values, epoch: String(read.epoch) };
  $("settings").elements.epoch.value ||= current.epoch;
  const lost = job?.error && h("p.warn", `The job's other ranks cannot be shown. ${visible(job.error.message)}`);
  const { world_size: worldSize, rank } = read.arguments;
  return { values: current, read, job: lost ? null : job, lost, worldSize, rank: Number(values.rank ?? rank) };
}

/** Asks for a document, and draws its fields. `optionsOf(document)` adds to those of `fieldViews`. */
async function showFields(path, query, signal, optionsOf = () => ({})) {
  const asked = { limit: LIMITS[0], rich: true, ...filled(query) };
  const found = await get(path, asked, signal);
  signal.throwIfAborted();
  const limit = LIMITS.find((one) => one > asked.limit);
  const failed = (error) => signal.aborted || $("batch-fields").prepend(problem(error.message));
  const more = limit && (() => showFields(path, { ...query, limit }, signal, optionsOf).catch(failed));
  const fetch = (extra) => get(path, { ...asked, ...extra }, signal);
  fill($("batch-fields"), fieldViews(found, { more, fetch, ...optionsOf(found) }));
  return found;
}

async function loadBatch({ values, read, job, lost, worldSize, rank }, signal) {
  const { dataset, step = "0", limit, rich, mark } = values;
  const path = `${datasetPath(dataset)}/batches/${encodeURIComponent(step)}`;
  const sampleLink = shown.streamed ? undefined : (sample) => linkFrom(values, { sample });
  const hasLines =
    (job || values.ranks === "all") && Number.isInteger(worldSize) && worldSize > 1 && worldSize <= 2 ** 16;
  if (hasLines) showRanks(values, worldSize, rank, job);
  const batch = await showFields(path, { ...settingsOf(values), limit, rich }, signal, (found) => ({
    sampleLink,
    markedRow: rowOf(found, values),
  }));
  const marked = rowOf(batch, values);
  showFacts(batch, !hasLines && worldSize > 1 && linkFrom(values, { ranks: "all" }));
  pointArrows("step", batch.step, batch.steps ?? Infinity);
  fill(
    $("batch-samples"),
    lost,
    batch.assumed && h("p.warn", ASSUMED),
    mark !== undefined && marked === undefined && h("p.warn", `Sample ${visible(mark)} is not in this batch.`),
    sampleList(batch, sampleLink, marked),
  );
  showBatchSnippets(dataset, batch, path, filled(settingsOf(values)), read);
}

/** The link's row, unless that holds another sample than the link says. */
function rowOf({ indices }, { row, mark }) {
  if (/^\d+$/.test(row) && row < indices.length && [undefined, String(indices[row])].includes(mark)) return Number(row);
  const found = indices.findIndex((index) => String(index) === mark);
  return found < 0 ? undefined : found;
}

async function loadSample({ values, job, lost, worldSize }, signal) {
  const { dataset, sample, params, code, session, epoch, limit, rich } = values;
  const [path, query] = [
    `${datasetPath(dataset)}/samples/${encodeURIComponent(sample)}`,
    { params, code, session, epoch },
  ];
  const box = h("div.steps");
  fill($("batch-samples"), lost, box);
  // The steps may take a scan, and a sample that fails to load has them too. So neither waits for the other.
  if (/^\d+$/.test(sample) && Number(sample) < shown.size) {
    showSteps(box, {
      epoch: epoch ?? 0,
      hasRanks: worldSize > 1,
      ask: (from) => get(`${path}/steps`, { ...settingsOf(values), from_draw: from }, signal),
      stepLink: ({ step, rank, row }) =>
        linkFrom(onRank(values, rank, job?.sessions), { sample: undefined, step, row, mark: sample }),
    });
  }
  const found = await showFields(path, { ...query, limit, rich }, signal).catch((error) => {
    throw Object.assign(error, { isOfSample: true });
  });
  fill(
    $("batch-facts"),
    h("span", `of ${whole(shown.size)}`),
    h("span", h("code", visible(found.type)), " before collation"),
    h("span", "Any random augmentation is drawn anew, and is not a batch's."),
  );
  pointArrows("sample", found.index, shown.size);
  showSampleSnippets(path, filled(query));
}

function showFacts(
  { step, steps, rank, world_size: ranks, indices, skipped, repeated, padding_share: share, padding_guess: isGuess },
  allRanks,
) {
  fill(
    $("batch-facts"),
    h("span", "step ", h("b", whole(step)), steps !== null && ` of ${whole(steps)}`),
    ranks > 1 &&
      h(
        "span",
        "rank ",
        h("b", rank),
        ` of ${whole(ranks)}`,
        allRanks && [" · ", h("a", { href: allRanks }, "all ranks")],
      ),
    fact(whole(indices.length), plural(indices.length, "sample")),
    share !== null &&
      h(share > 0.3 ? "span.warn" : "span", fact(percent(share), "lost to padding"), isGuess && [" ", guessMark()]),
    skipped.length > 0 && h("span.warn", fact(whole(skipped.length), "skipped")),
    repeated > 0 && h("span.warn", fact(whole(repeated), "repeated")),
  );
}

/** To the neighbours of `at` below `stop`. With no arguments, they point nowhere. */
function pointArrows(name, at, stop) {
  for (const [id, target] of [
    ["previous", at - 1],
    ["next", at + 1],
  ]) {
    if (target >= 0 && target < stop) $(id).href = linkFrom(current, { [name]: target });
    else $(id).removeAttribute("href");
  }
}

function go(target) {
  if (target !== location.hash) return void (location.hash = target);
  clearRanks();
  load();
}

function choose(event) {
  event.preventDefault();
  go(chosen(current, event.target.name));
}

$("settings").onsubmit = choose;
for (const select of $("settings").querySelectorAll("select")) select.onchange = choose;

$("lookup").onsubmit = (event) => {
  event.preventDefault();
  const entered = Object.fromEntries(new URLSearchParams(chosen(current).slice(1)));
  go(linkFrom(entered, { sample: $("lookup-index").value.replace(/[\s,#]/g, "") }));
};

// At once, since a new link may take a request or a build before it comes to `showBatch`.
addEventListener("hashchange", suspend);
copies($("copy"), () => new URL($("batch").ariaBusy === "true" ? location.hash : link(current), location.href).href);
for (const id of ["python", "curl"]) copies($(`copy-${id}`), () => $(id).textContent);
