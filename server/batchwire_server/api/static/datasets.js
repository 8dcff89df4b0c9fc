// What a dataset holds: its fields, its balance of labels and its lengths.

import { datasetPath, get, link } from "./api.js";
import { classes, lengths, values } from "./distributions.js";
import { $, fact, fill, h, plural, problem, shape, visible, whole } from "./dom.js";

let shown = null;
let counting = null;

/** The chosen target's tabs are the datasets of its `variant`, where that is built. The others' are their defaults. */
export function showTabs(served, chosen, datasets, variant, current) {
  const tab = (name, size, values) =>
    h("a", { href: link({ dataset: name, ...values }), ariaCurrent: String(name === current) }, h("b", name), size);
  const tabs = served.targets.map((target) => {
    const values = target.name === chosen.name ? variant : {};
    const found =
      target.name === chosen.name ? datasets : served.datasets.filter((one) => target.datasets.includes(one.name));
    if (!found?.length)
      return tab(target.name, !values.params && !target.datasets.length && "needs parameters", values);
    return found.map((one) => tab(one.name, one.streamed ? "streamed" : whole(one.size), values));
  });
  fill($("datasets"), tabs);
}

export function showDataset(dataset, variant) {
  if (shown === dataset) return;
  shown = dataset;
  showOutline(dataset);
  showStats(dataset, variant);
}

async function showStats(dataset, variant) {
  counting?.abort();
  const { signal } = (counting = new AbortController());
  function both(draw) {
    for (const [id, title] of Object.entries({ labels: "Labels", lengths: "Lengths" })) {
      const [source, ...body] = draw(id);
      fill($(id), h("div.line", h("h2", title), source), body);
    }
  }
  both(() => [null, h("p.muted", "Counting…")]);
  try {
    const stats = await get(`${datasetPath(dataset.name)}/stats`, variant, signal);
    const views = { labels: stats.values ? values : classes, lengths };
    both((id) => {
      const part = (id === "labels" && stats.values) || stats[id];
      if (!part) return [null, h("p.muted.reason", visible(stats.missing[id], "\n"))];
      const isSampled = part.counted < dataset.size;
      const source = [
        part.field && `field ${visible(part.field)}`,
        part.guess && "a guess",
        isSampled && `from ${whole(part.counted)} samples`,
      ];
      return [h("span.muted.end", source.filter(Boolean).join(", ")), views[id](part, isSampled)];
    });
  } catch (error) {
    const again = () => h("p", h("button", { onclick: () => showStats(dataset, variant) }, "Try again"));
    if (!signal.aborted) both(() => [null, problem(error.message), again()]);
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
