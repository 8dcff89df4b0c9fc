// The charts of a dataset: its classes, its labels that are numbers, and its lengths.

import { bar, counted, fact, fill, h, percent, plural, visible, whole } from "./dom.js";

const FEW_CLASSES = 6; // More than fit in the list also get a chart and a search.
const MOST_COLUMNS = 100;
const KINDS = {
  multi: "read as a 0 or 1 for each class",
  token: "counted by token",
  list: "any number to a sample",
};

function column(name, count, tallest, unit = "sample") {
  const height = count ? `max(2px, ${(100 * count) / tallest}%)` : 0;
  return h("div", { title: `${name}: ${counted(count, unit)}` }, h("span", { style: { height } }));
}

export function classes(labels, isSampled) {
  const { classes: number, kind, empty, ignored, counts, rarest } = labels;
  const listed = [...counts, ...rarest];
  if (!listed.length) return h("p.muted.reason", "Every label is -100, which the loss ignores.");
  const [largest, smallest] = [listed[0].count, listed.at(-1).count];
  const stride = Math.ceil(counts.length / MOST_COLUMNS);
  const skyline = counts
    .filter((_, place) => place % stride === 0)
    .map(({ name, count }) => column(visible(name), count, largest, "label"));
  return [
    h(
      "p.facts",
      fact(whole(number), plural(number, "class")),
      KINDS[kind] && h("span", KINDS[kind]),
      ignored > 0 && fact(whole(ignored), "ignored"),
      empty > 0 && h("span.warn", fact(whole(empty), isSampled ? "not met in these samples" : "with no sample")),
      !empty && fact(`${(largest / smallest).toFixed(1)} : 1`, "largest to smallest"),
      number > listed.length && h("span", `the ${whole(counts.length)} largest and rarest are listed`),
    ),
    number > FEW_CLASSES &&
      !rarest.length &&
      h("div.histogram.skyline", { role: "img", ariaLabel: "Classes by size" }, skyline),
    classList(listed, kind === "multi" ? labels.counted : labels.total),
  ];
}

function classList(listed, total) {
  const list = h("div.list", { tabIndex: 0 });
  const search = h("input", { type: "search", placeholder: "find a class", ariaLabel: "Find a class", oninput: draw });
  const order = h(
    "select",
    { ariaLabel: "Order of the classes", onchange: draw },
    h("option", "largest first"),
    h("option", "rarest first"),
  );
  function draw() {
    const found = listed.filter(({ name }) => name.toLowerCase().includes(search.value.trim().toLowerCase()));
    const rows = (order.selectedIndex ? found.toReversed() : found).map(({ name, count }) =>
      h(
        "tr",
        h("td.clip", { title: name }, visible(name)),
        h("td.wide", bar(count / (listed[0].count || 1))),
        h("td.number", whole(count)),
        h("td.number.muted", count && count / total < 0.001 ? "<0.1%" : percent(count / (total || 1))),
      ),
    );
    fill(
      list,
      rows.length ? h("table", h("tbody", rows)) : h("p.muted", "No listed class has such a name."),
    ).scrollTop = 0;
  }
  draw();
  return [listed.length > FEW_CLASSES && h("div.line.finder", order, search), list];
}

export function values({ total, not_finite: notFinite, min, median, max, counts }) {
  const edge = (place) => Number((min + ((max - min) * place) / counts.length).toPrecision(6));
  const columns = counts.map((count, place) =>
    column(`about ${edge(place)} to ${edge(place + 1)}`, count, Math.max(...counts), "value"),
  );
  return [
    h(
      "p.facts",
      fact(whole(total), plural(total, "number")),
      fact(String(median), "median"),
      notFinite > 0 && h("span.warn", fact(whole(notFinite), "NaN or infinite")),
    ),
    histogram("Values", columns, String(min), String(max)),
  ];
}

export function lengths({ min, median, p95, max, bins }) {
  const tallest = Math.max(...bins.map(({ count }) => count));
  const columns = bins.map(({ low, high, count }) => column(low === high ? low : `${low} to ${high}`, count, tallest));
  return [
    h("p.facts", fact(whole(median), "median"), fact(whole(p95), "95th percentile"), fact(whole(max), "longest")),
    histogram("Lengths", columns, whole(min), whole(max)),
  ];
}

const histogram = (name, columns, low, high) => [
  h("div.histogram", { role: "img", ariaLabel: `${name} from ${low} to ${high}` }, columns),
  low !== high && h("div.line.muted", h("span", low), h("span.end", high)),
];
