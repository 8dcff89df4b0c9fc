// Choosing a batch, and showing it.

import { datasetPath, filled, get, link, place } from "./api.js";
import { $, fact, fill, h, percent, plural, problem, whole } from "./dom.js";
import { fieldViews } from "./fields.js";
import { showSnippets } from "./snippets.js";

const LIMITS = [2 ** 13, 2 ** 15, 2 ** 17]; // Values of each field: at first, and after each "Show more".
const form = $("settings");
const controls = [...form.elements].filter((control) => control.name);
let loading = null;
let current = null; // The link's values.

export function showBatch(dataset, variant, here) {
  const { batch_size: size, shuffle, sampler } = dataset.defaults;
  const known = Object.entries(here).filter(([name]) => name === "session" || controls.some((one) => one.name === name));
  const subject = ({ dataset: name, params, code }) => link({ name, params, code });
  const before = current && subject(current);
  current = { dataset: dataset.name, ...filled(variant), ...Object.fromEntries(known) };
  if (subject(current) !== before) for (const id of ["batch-facts", "batch-fields", "python", "curl"]) fill($(id));
  // A bare dataset's default is batches of one, which show nothing. The link says so, to mean the same everywhere.
  // An iterable dataset refuses to be shuffled.
  if (!known.length && size === 1 && !shuffle && !sampler) {
    Object.assign(current, { batch_size: 32 }, !dataset.streamed && { shuffle: true });
  }
  if (link(current) !== link(place()) && known.length === 0) history.replaceState(null, "", link(current));
  fillForm(dataset);
  load(LIMITS[0]);
}

function fillForm({ defaults, samplers }) {
  const served = { bucket: false, even_batches: true, ...defaults };
  const option = (value, text = value) => h("option", { value }, text);
  for (const select of form.querySelectorAll("select.flag")) {
    fill(select, option("", served[select.name] ? "(yes)" : "(no)"), option("true", "yes"), option("false", "no"));
  }
  fill(form.elements.sampler, option("", served.sampler ? "(served)" : "(none)"), samplers.map((name) => option(name)));
  for (const name of ["batch_size", "seed"]) form.elements[name].placeholder = served[name] ?? "";
  for (const control of controls) control.value = current[control.name] ?? "";
  $("sampling").hidden = $("sampling").disabled = Boolean(current.session);
  const own = h("a", { href: link({ dataset: current.dataset, params: current.params }) }, "Choose your own");
  fill($("borrowed"), "With the settings of session ", h("code", current.session), ". ", own).hidden = !current.session;
}

async function load(limit) {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const { dataset, step = "0", ...settings } = current;
  $("batch").ariaBusy = "true";
  try {
    const path = `${datasetPath(dataset)}/batches/${encodeURIComponent(step)}`;
    const batch = await get(path, { ...settings, limit, rich: true }, signal);
    if (signal.aborted) return;
    const next = LIMITS.find((one) => one > limit);
    showFacts(batch);
    pointArrows(batch.step, batch.steps ?? Infinity);
    fill($("batch-fields"), fieldViews(batch, { more: next && (() => load(next)), fetch: (extra) => get(path, { ...settings, limit, rich: true, ...extra }, signal) }));
    showSnippets(dataset, batch.step, path, filled(settings));
    $("snippets").hidden = false;
  } catch (error) {
    if (signal.aborted) return;
    fill($("batch-facts"));
    $("snippets").hidden = true;
    pointArrows(Number(step), Infinity);
    fill($("batch-fields"), problem(error.message));
  }
  $("batch").ariaBusy = "false";
}

function showFacts({ step, steps, indices, skipped, repeated, padding_share: share }) {
  fill(
    $("batch-facts"),
    h("span", "step ", h("b", whole(step)), steps !== null && ` of ${whole(steps)}`),
    fact(whole(indices.length), plural(indices.length, "sample")),
    share !== null && h(share > 0.3 ? "span.warn" : "span", fact(percent(share), "lost to padding")),
    skipped.length > 0 && h("span.warn", fact("skipped", skipped.slice(0, 16).join(", ") + (skipped.length > 16 ? ", …" : ""))),
    repeated > 0 && h("span.warn", fact(whole(repeated), "repeated")),
  );
}

function pointArrows(step, steps) {
  for (const [id, target] of [["previous", step - 1], ["next", step + 1]]) {
    if (target >= 0 && target < steps) $(id).href = link({ ...current, step: target });
    else $(id).removeAttribute("href");
  }
}

function choose(event) {
  event.preventDefault();
  const values = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  const { dataset, params, code, session } = current;
  const chosen = { dataset, params, code, session, ...Object.fromEntries(values) };
  if (event.target.name === "sampler" && chosen.sampler) chosen.shuffle = ""; // They exclude each other.
  const target = link({ ...chosen, step: chosen.step || 0 });
  if (target === location.hash) load(LIMITS[0]);
  else location.hash = target;
}

form.onsubmit = choose;
for (const select of form.querySelectorAll("select")) select.onchange = choose;

function copies(id, text, byHand) {
  const label = $(id).textContent;
  $(id).onclick = async () => {
    // Plain HTTP to another machine has no clipboard API.
    const copied = await navigator.clipboard?.writeText(text()).then(() => true, () => false);
    if (!copied) return byHand();
    fill($(id), "Copied");
    setTimeout(fill, 1500, $(id), label);
  };
}

const address = () => new URL(link(current), location.href).href;
copies("copy", address, () => prompt("The link to this batch", address()));
for (const id of ["python", "curl"]) copies(`copy-${id}`, () => $(id).textContent, () => getSelection().selectAllChildren($(id)));
