// Between batches and samples: a batch's list of its samples, and a sample's list of the steps that hold it.

import { counted, fill, h, problem, whole } from "../dom.js";

const FIRST_SAMPLES = 128;
const FIRST_STEPS = 64;

/** A stream's samples have no index, and so no `sampleLink`. */
export const sampleLinks = (indices, sampleLink, marked) =>
  indices.map((index, row) =>
    h(
      sampleLink ? "a" : "span",
      { ...(sampleLink && { href: sampleLink(index) }), ariaCurrent: row === marked ? "true" : null },
      index,
    ),
  );

/** The first `most` items, and a button for the rest. */
function folded(count, most, draw) {
  const box = h("span.indices");
  const rest = h("button", { onclick: () => fill(box, draw(count)) }, `and ${whole(count - most)} more`);
  return fill(box, draw(most), count > most && rest);
}

export function sampleList({ indices, skipped, streamed }, sampleLink, marked) {
  const list = (name, found, row) =>
    h(
      "div.listed",
      name,
      folded(found.length, Math.max(FIRST_SAMPLES, (row ?? 0) + 1), (most) =>
        sampleLinks(found.slice(0, most), sampleLink, row),
      ),
    );
  const draws = h("span.muted", { title: "A stream's samples have no index. These count its draws." }, "draws");
  return [
    list(streamed ? draws : h("span.muted", "samples"), indices, marked),
    skipped.length > 0 && list(h("span.warn", "skipped"), skipped),
  ];
}

/** Fills `box` with what `ask(from_draw)` finds. `stepLink(found)` is the address of one of its batches. */
export async function showSteps(box, { epoch, hasRanks, ask, stepLink }) {
  const [steps, skipped] = [new Map(), new Map()];
  let dropped = 0;
  const where = ({ step, rank }) => `step ${whole(step)}${hasRanks ? `, rank ${rank}` : ""}`;
  const anchor = (one) =>
    h("a.button", { href: stepLink(one) }, where(one), "row" in one && `, row ${one.row}${one.unchecked ? "?" : ""}`);
  const list = (found) => folded(found.size, FIRST_STEPS, (most) => [...found.values()].slice(0, most).map(anchor));

  async function search(from) {
    const answer = await ask(from).catch((error) => void fill(box, from && [...box.children], problem(error.message)));
    if (!answer) return;
    for (const one of answer.steps) steps.set(`${one.step} ${one.rank} ${one.row}`, one);
    for (const one of answer.skipped ?? []) skipped.set(`${one.step} ${one.rank}`, one);
    dropped += answer.dropped ?? 0;
    const { first_step: first, next_draw: next, draws } = answer;
    const onward = h(
      "button",
      { onclick: () => (fill(onward, "Searching…").disabled = true) && search(next) },
      "Search on",
    );
    const part = first || next ? "the part that was searched of epoch" : "epoch";
    fill(
      box,
      h("div.listed", h("span.muted", `In ${part} ${epoch}`), steps.size ? list(steps) : h("b", "no batch holds it.")),
      skipped.size > 0 && h("div.listed", h("span.warn", "Skipped as bad in"), list(skipped)),
      dropped > 0 && h("p.warn", `drop_last leaves out ${counted(dropped, "draw")} of it.`),
      [...steps.values()].some((one) => one.unchecked) &&
        h("p.warn", "A row with ? is the planned one. Samples that its batch skips move it up."),
      first > 0 &&
        h("p.warn", `The steps before ${whole(first)} had other settings, before a resume, and were not searched.`),
      next !== undefined && h("p.line.warn", `The search stopped at draw ${whole(next)} of ${whole(draws)}.`, onward),
      answer.assumed && h("p.muted", "All ranks are taken to have this session's settings."),
    );
  }

  fill(box, h("p.muted", "Finding its steps…"));
  await search();
}
