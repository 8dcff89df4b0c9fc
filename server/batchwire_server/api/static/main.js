// The inspector: follows the link in the address bar, and keeps the live parts fresh.

import { get, place } from "./api.js";
import { showBatch } from "./batch.js";
import { showDataset } from "./datasets.js";
import { $, fill } from "./dom.js";
import { showRoutes } from "./routes.js";
import { showOutage, showServer, showSessions } from "./sessions.js";

const POLL_MILLISECONDS = 2000;
let datasets = null;

function render() {
  const here = place();
  $("routes").hidden = here.page !== "api";
  $("data").hidden = here.page === "api" || !datasets;
  if (here.page === "api") return showRoutes();
  if (!datasets) return;
  const missing = here.dataset && !datasets.some((one) => one.name === here.dataset);
  const dataset = datasets.find((one) => one.name === here.dataset) ?? datasets[0];
  notice(missing && `This server has no dataset named “${here.dataset}”.`);
  document.title = `${dataset.name} · batchwire`;
  showDataset(datasets, dataset);
  showBatch(dataset, missing ? {} : here);
}

function notice(message) {
  fill($("notice"), message).hidden = !message;
}

async function poll(wasLost) {
  let [lost, answered] = [false, false];
  try {
    if (!document.hidden || !datasets) {
      showServer(await get("v1/server"));
      answered = true;
      // After an outage this may be another server, with other data.
      if (!datasets || wasLost) {
        datasets = await get("v1/datasets");
        render();
      }
      showSessions(await get("v1/sessions"));
    } else {
      lost = wasLost;
    }
  } catch (error) {
    lost = true;
    if (!answered) showOutage();
    notice(error instanceof TypeError ? "The server does not answer. Trying again." : error.message);
  }
  setTimeout(poll, POLL_MILLISECONDS, lost);
}

addEventListener("hashchange", render);
poll(false);
