// A field of tokens, as a grid of pieces or ids, or as running text.

import { bar, h, percent, problem, visible, whole } from "../dom.js";
import { heading, loader, marking, pager, placeHead, reading, redraw, reveal, rowAt, titled } from "./parts.js";

let mode = "tokens"; // Stays the same from step to step.

export function tokenView(view, path, first) {
  const section = h("section.field");
  const axis = first.samples?.axis ?? 0;
  const total = first.shape.length === 1 ? 1 : first.shape[axis];
  const load = loader(view, section, (doc) => {
    draw(doc.fields[path]);
    reveal(section.querySelector(".marked"));
  });
  const turn = (start) => load({ field: path, window: `${axis ? ":," : ""}${start}:` });

  function draw(field) {
    const { real, pieces, error } = field.tokens;
    const modes = pieces ? ["tokens", "ids", "text"] : ["ids"];
    const now = modes.includes(mode) ? mode : "ids";
    const button = (name) =>
      h(
        "button",
        { ariaLabel: name, ariaPressed: String(name === now), onclick: () => ((mode = name), draw(field)) },
        name,
      );
    const start = field.window?.[axis][0] ?? 0;
    const width = field.shape.at(axis ? 0 : -1);
    const rows = real.map((_, row) => {
      const length = field.tokens.lengths[row];
      const head = h(
        "th",
        h("div", placeHead(view, field, start + row), bar(length / width, "fill"), h("span.length", whole(length))),
      );
      return h(
        marking("tr", view, rowAt(field, start + row)),
        head,
        now === "text" ? text(field.tokens, row) : cells(field, row, now === "tokens"),
      );
    });
    const cut = field.truncated && [
      real.length < total && pager("rows", start, start + real.length, total, real.length, turn),
      real[0]?.length < width && `Only the first ${whole(real[0].length)} of ${whole(width)} positions are shown.`,
      view.more && h("button", { onclick: view.more }, "Show more"),
    ];
    redraw(
      section,
      heading(path, field, legend(field, now), h("span.modes.end", modes.length > 1 && modes.map(button))),
      error && problem(error),
      h("div.grid", { tabIndex: 0 }, h(`table.${now}`, h("tbody", rows))),
      cut && h("p.line.muted.cut", cut),
    );
  }

  draw(first);
  const marked = first.samples && (first.samples.order?.indexOf(view.markedRow) ?? view.markedRow);
  if (marked >= first.tokens.real.length && marked < total) turn(marked);
  return section;
}

function legend({ padding, tokens }, now) {
  return [
    tokens.guess &&
      reading(
        "read as tokens",
        true,
        "It holds whole numbers and the pipeline can decode, but it is not named as tokens.",
      ),
    padding &&
      reading(
        [h("span.swatch"), `${percent(padding.share)} padding, going by ${visible(padding.source)}`],
        padding.guess,
        "Neither the samples nor an attention mask say so.",
      ),
    tokens.learnt && reading([h("span.swatch.learnt"), `in the loss, going by ${titled(tokens.learnt_source)}`]),
    tokens.starts && reading([h("span.swatch.starts"), "a document starts"]),
    now === "text" &&
      tokens.text_guess &&
      reading("joined by the look of the pieces", true, "No tokenizer is known, only a function that gives pieces."),
  ];
}

const kinds = (learnt, starts) =>
  (learnt === undefined ? "" : learnt ? ".learnt" : ".unlearnt") + (starts ? ".starts" : "");

function cells(field, row, decoded) {
  const { real, pieces, spelt = pieces, tags, learnt, starts } = field.tokens;
  const ids = field.tokens.ids?.[row] ?? (field.shape.length === 1 ? field.values : field.values[row]);
  return ids.map((id, place) => {
    if (!real[row][place]) return h("td.pad", { title: `padding, id ${id}` }, decoded ? "" : id);
    const title = pieces ? `id ${id}: ${visible(pieces[row][place])}` : "";
    const tag = tags && h("small", visible(tags[row][place] ?? ""));
    return h(
      `td${kinds(learnt?.[row][place], starts?.[row][place])}`,
      { title },
      decoded ? visible(spelt[row][place]) : id,
      tag,
    );
  });
}

function text({ text: texts, runs, learnt, starts }, row) {
  const run = (one) => h(`span${kinds(learnt && one.learnt, one.starts)}`, visible(one.text));
  const unmarked = (learnt || starts) && texts[row] && h("em.muted", " (too many marks for text: see its tokens)");
  return h("td.text", runs?.[row] ? runs[row].map(run) : [visible(texts[row]), unmarked]);
}
