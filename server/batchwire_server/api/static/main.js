// The inspector: follows the link in the address bar, and keeps the live parts fresh.
//
// Only a person's action builds a variant or keeps it alive. What is polled are lists, which touch none.

import { get, link, place } from "./api.js";
import { clearBatch, showBatch } from "./batch.js";
import { build, isDefault, listing, targetOf, variantOf } from "./choice.js";
import { showDataset, showTabs } from "./datasets.js";
import { $, fill, visible } from "./dom.js";
import { showJobs } from "./jobs.js";
import { showParameters, showState, showVariants } from "./parameters.js";
import { keepPolling } from "./polling.js";
import { showRoutes } from "./routes.js";
import { showCode, showServer } from "./server.js";

let served = null; // { code, targets, datasets }
let shown = null; // { key, target, asked, built, dataset }: `asked` is the link's variant, and `built` the server's.
let rendering = null;

async function render() {
  rendering?.abort();
  const { signal } = (rendering = new AbortController());
  let here = place();
  $("routes").hidden = here.page !== "api";
  $("data").hidden = here.page === "api" || !served;
  if (here.page === "api") return (notice(null), showRoutes(served?.datasets[0]?.name, signal));
  if (!served) return;
  const named = targetOf(served.targets, here.dataset);
  notice(here.dataset && !named && `This server has no dataset named “${here.dataset}”.`);
  if (here.dataset && !named) here = {};
  const target = named ?? served.targets[0];
  const asked = await variantOf(here);
  if (signal.aborted) return;
  // Stepping through one variant's batches asks for nothing else.
  const key = JSON.stringify([target.name, asked]);
  if (shown?.key !== key || !shown.built) {
    clearBatch();
    shown = { key, target: target.name, asked, built: null, dataset: here.dataset };
    showParameters(target, asked.params === "{}" ? "" : asked.params);
    const built = await find(target, asked, signal);
    if (signal.aborted || !built) return;
    shown.built = built;
  }
  const { datasets } = shown.built;
  const isOpen = !here.dataset || here.dataset === target.name;
  const dataset = datasets.find((one) => one.name === here.dataset) ?? (isOpen ? datasets[0] : null);
  const names = datasets.map((one) => one.name).join(", ");
  showState(!dataset && new Error(`There is no dataset named “${here.dataset}” here. There are: ${names}.`));
  present(target, dataset);
  if (!dataset) return;
  showDataset(dataset, asked);
  showBatch(dataset, asked, here);
}

/** The variant with its datasets, or else nothing, once the page says why. */
async function find(target, asked, signal) {
  if (isDefault(target, asked)) {
    return {
      params: "",
      code: served.code,
      datasets: served.datasets.filter((one) => target.datasets.includes(one.name)),
    };
  }
  present(target, null);
  if (!asked.params && !target.datasets.length) {
    return showState("This function needs parameters. Enter them above, or choose a variant that a trainer has built.");
  }
  showState("Loading this variant. The first request for it builds it.");
  return build(target, asked, signal).catch((error) => void (signal.aborted || showState(error)));
}

/** No batch is ever left on show under another variant's parameters. */
function present(target, dataset) {
  shown.dataset = dataset?.name ?? shown.dataset;
  $("contents").hidden = !dataset;
  if (!dataset) clearBatch();
  document.title = `${dataset?.name ?? target.name} · batchwire`;
  showTabs(served, target, shown.built?.datasets, shown.asked, dataset?.name ?? target.name);
  showLists();
}

function showLists() {
  const target = served.targets.find((one) => one.name === shown?.target);
  if (!target) return;
  const { asked, built, dataset } = shown;
  showParameters(target, asked.params === "{}" ? "" : asked.params);
  showVariants(target, { ...built, dataset }, served.code);
  $("earlier").hidden = !asked.code || asked.code === served.code;
  $("newest").href = link({ dataset, params: asked.params });
}

/** After a reload or an outage. A variant that the server does not have at this moment is left to be asked for. */
function renew(wasLost) {
  const target = served.targets.find((one) => one.name === shown?.target);
  if (place().page !== "api" && target && !isDefault(target, shown.asked)) {
    const { asked, built } = shown;
    if (asked.code && !wasLost) return;
    const code = asked.code || served.code;
    const isBase = built?.params === "" && code === served.code && target.datasets.length;
    if (!isBase && !(built && listing(target, { params: built.params, code }))) {
      if (!built) return;
      shown.built = null;
      present(target, null);
      return showState("The server no longer has this variant as it was shown. Apply builds it again.");
    }
  }
  shown = null;
  render();
}

function notice(message) {
  fill($("notice"), message && visible(message)).hidden = !message;
}

async function update(signal, wasLost) {
  const server = await get("v1/server", {}, signal);
  const targets = await get("v1/variants", {}, signal);
  // After an outage this may be another server, with other data.
  const isStale = shown?.built && !shown.asked.code && shown.built.code !== server.code; // Built during a reload.
  const isNew = !served || wasLost || server.code !== served.code || isStale;
  served = { code: server.code, targets, datasets: isNew ? await get("v1/datasets", {}, signal) : served.datasets };
  if (isNew) renew(wasLost);
  showLists();
  showCode(server);
  await showJobs(server.code, signal);
  showServer(server);
}

addEventListener("hashchange", render);
keepPolling(update);
