// What a dataset holds: its fields, its balance of labels and its lengths.

import { datasetPath, get, link } from "./api.js";
import { $, bar, counted, fact, fill, h, percent, plural, problem, shape, visible, whole } from "./dom.js";

const FEW_CLASSES = 6; // More than fit in the list also get a chart.
const MOST_COLUMNS = 100;
let shown = null;

/** The chosen target's tabs are the datasets of its `variant`, where that is built. The others' are their defaults. */
export function showTabs(served, chosen, datasets, variant, current) {
  const tab = (name, size, values) =>
    h("a", { href: link({ dataset: name, ...values }), ariaCurrent: String(name === current) }, h("b", name), size);
  const tabs = served.targets.map((target) => {
    const values = target.name === chosen.name ? variant : {};
    const found = target.name === chosen.name ? datasets : served.datasets.filter((one) => target.datasets.includes(one.name));
    if (!found?.length) return tab(target.name, !values.params && !target.datasets.length && "needs parameters", values);
    return found.map((one) => tab(one.name, one.streamed ? "streamed" : whole(one.size), values));
  });
  fill($("datasets"), tabs);
}

export async function showDataset(dataset, variant) {
  if (shown === dataset) return;
  shown = dataset;
  showOutline(dataset);
  const cards = { labels: ["Labels", labels], lengths: ["Lengths", lengths] };
  for (const [id, [title]] of Object.entries(cards)) fill($(id), h("h2", title), h("p.muted", "Counting…"));
  const stats = await get(`${datasetPath(dataset.name)}/stats`, variant).catch((error) => ({ error }));
  if (shown !== dataset) return;
  for (const [id, [title, draw]] of Object.entries(cards)) {
    const part = stats[id];
    const sampled = part?.counted < dataset.size && h("span.muted.end", `from ${whole(part.counted)} samples`);
    const reason = () => (stats.error ? problem(stats.error.message) : h("p.muted.reason", visible(stats.missing[id], "\n")));
    fill($(id), h("div.line", h("h2", title), sampled), part ? draw(part) : reason());
  }
}

function showOutline({ size, fields, fingerprint, on_error: onError }) {
  const rows = Object.entries(fields).map(([path, field]) =>
    h("tr", h("td", h("code", visible(path))), h("td.muted", field.dtype), h("td.muted.number", shape(field.shape))),
  );
  fill(
    $("outline"),
    h("div.line", h("h2", "Fields"), h("span.muted.end", "of a batch of one")),
    h(
      "p.facts",
      size === null ? h("span", "streamed samples") : fact(whole(size), plural(size, "sample")),
      onError === "skip" && h("span", "bad ones are skipped"),
    ),
    h("div.list", h("table", h("tbody", rows))),
    h("p.muted.clip", { title: fingerprint }, "fingerprint ", h("code", visible(fingerprint))),
  );
}

function column(name, count, tallest) {
  const height = count ? `max(2px, ${(100 * count) / tallest}%)` : 0;
  return h("div", { title: `${name}: ${counted(count, "sample")}` }, h("span", { style: { height } }));
}

function labels({ counted: total, classes, counts }) {
  const [largest, smallest] = [counts[0].count, counts.at(-1).count];
  const empty = counts.filter(({ count }) => !count).length;
  const rows = counts.map(({ name, count }) =>
    h(
      "tr",
      h("td.clip", { title: name }, visible(name)),
      h("td.wide", bar(count / largest)),
      h("td.number", whole(count)),
      h("td.number.muted", percent(count / total)),
    ),
  );
  const stride = Math.ceil(counts.length / MOST_COLUMNS);
  const skyline = counts.filter((_, place) => place % stride === 0).map(({ name, count }) => column(visible(name), count, largest));
  return [
    h(
      "p.facts",
      fact(whole(classes), plural(classes, "class")),
      empty > 0 && h("span.warn", fact(whole(empty), "with no sample")),
      !empty && classes === counts.length && fact(`${(largest / smallest).toFixed(1)} : 1`, "largest to smallest"),
      classes > counts.length && h("span", `the ${whole(counts.length)} largest are listed`),
    ),
    counts.length > FEW_CLASSES && h("div.histogram.skyline", { role: "img", ariaLabel: "Classes by size" }, skyline),
    h("div.list", h("table", h("tbody", rows))),
  ];
}

function lengths({ min, median, p95, max, bins }) {
  const tallest = Math.max(...bins.map(({ count }) => count));
  const columns = bins.map(({ low, high, count }) => column(low === high ? low : `${low} to ${high}`, count, tallest));
  return [
    h("p.facts", fact(whole(median), "median"), fact(whole(p95), "95th percentile"), fact(whole(max), "longest")),
    h("div.histogram", { role: "img", ariaLabel: `Lengths from ${min} to ${max}` }, columns),
    min < max && h("div.line.muted", h("span", whole(min)), h("span.end", whole(max))),
  ];
}
