// One step on all its ranks: a line for each, which links to that rank's batch.

import { datasetPath, get, link } from "../api.js";
import { $, counted, fill, h, percent, visible, whole } from "../dom.js";
import { guessMark } from "../fields/parts.js";
import { sampleLinks } from "./samples.js";
import { linkFrom, settingsOf } from "./settings.js";

const FIRST_RANKS = 32; // Loaded unasked. Each costs the server a batch.
const AT_ONCE = 3; // Of the browser's six connections, so that polls and the batch on show need not wait.
const MOST_INDICES = 8;
const MOST_NAMED = 12;
export const ASSUMED = "This rank's own session is not known, so it is taken to have the settings of another rank's.";
let shown = null; // { key, sessions, loading, lines }

/** The job's name, and each rank's session in the loader that has this one. */
export async function jobOf({ job, session }, signal) {
  const { name, loaders } = await get(`v1/jobs/${encodeURIComponent(job)}`, {}, signal);
  const loader = loaders.find((one) => one.ranks.some((rank) => rank.session === session));
  if (!loader) throw new Error(`The job ${name} has no session ${session}.`);
  return { name, sessions: new Map(loader.ranks.filter((one) => one.session).map((one) => [one.rank, one.session])) };
}

/** A link's values on another rank. A rank's own session brings its own variant. */
export function onRank(values, rank, sessions) {
  const own = sessions?.get(rank);
  if (!own) return { ...values, rank: rank || values.session ? rank : undefined };
  return {
    ...values,
    session: own,
    rank: undefined,
    ...(own !== values.session && { params: undefined, code: undefined }),
  };
}

function keyOf({ rank, row, mark, ...values }) {
  const { session, params, code, ...ofJob } = values;
  return link(Object.fromEntries(Object.entries(values.job ? ofJob : values).sort()));
}

/** The lines stay while a link only goes to another of their ranks. */
export function clearRanks(values) {
  const isOurs =
    values && shown?.key === keyOf(values) && (!values.job || [...shown.sessions.values()].includes(values.session));
  if (isOurs) return;
  shown?.loading.abort();
  shown = null;
  fill($("ranks"));
}

/** `job` is that of `jobOf`, if any. */
export function showRanks(values, worldSize, rank, job) {
  if (!shown) {
    const lines = Array.from({ length: worldSize }, (_, one) => line(onRank(values, one, job?.sessions), one));
    const [summary, rest] = [h("span.facts"), h("button")];
    shown = { key: keyOf(values), sessions: job?.sessions, loading: new AbortController(), lines };
    const { signal } = shown.loading;
    const waiting = [];
    const work = async () => {
      while (waiting.length && !signal.aborted) {
        await waiting.shift().load(signal);
        fill(summary, summed(lines));
      }
    };
    const load = (some) => waiting.push(...some) === some.length && Array.from({ length: AT_ONCE }, work);
    const others = lines.slice(FIRST_RANKS);
    rest.onclick = () => (rest.remove(), load(others));
    const headings = ["rank", "samples", "padding", "NaNs", "indices"];
    const head = h(
      "tr",
      headings.map((name, place) => h(place && place < 4 ? "th.number" : "th", name)),
    );
    fill(
      $("ranks"),
      h(
        "div.line",
        h("h3", job ? visible(job.name) : "All ranks"),
        summary,
        others.length > 0 && fill(rest, `Load the other ${whole(others.length)}`),
      ),
      h(
        "div.lines",
        { tabIndex: 0 },
        h(
          "table",
          h("thead", head),
          h(
            "tbody",
            lines.map((one) => one.element),
          ),
        ),
      ),
    );
    fill(summary, summed(lines));
    load(lines.slice(0, FIRST_RANKS));
  }
  shown.lines.forEach(({ element }, one) => (element.ariaCurrent = one === rank ? "true" : null));
  const [box, element] = [$("ranks").querySelector(".lines"), shown.lines[rank]?.element];
  const top = element?.offsetTop - box.scrollTop;
  if (top < element?.offsetHeight || top > box.clientHeight - element?.offsetHeight)
    box.scrollTop = element.offsetTop - box.clientHeight / 2;
}

function line(values, rank) {
  const name = h("td", h("a", { href: linkFrom(values) }, `rank ${rank}`));
  const self = { rank, name, element: h("tr", name, h("td.muted", { colSpan: 4 }, "not loaded")) };
  const after = (...cells) => (self.element.lastChild.remove(), self.element.append(...cells));
  self.load = async (signal) => {
    try {
      const path = `${datasetPath(values.dataset)}/batches/${encodeURIComponent(values.step ?? 0)}`;
      const batch = await get(path, { ...settingsOf(values), limit: 1 }, signal);
      const { indices, skipped, repeated, assumed, nans, padding_share: share } = batch;
      const sampleLink = batch.streamed ? null : (sample) => linkFrom(values, { sample });
      Object.assign(self, { isDone: true, hasNans: nans > 0, hasSkips: skipped.length > 0 });
      after(
        h("td.number", whole(indices.length)),
        h("td.number", share !== null && percent(share), batch.padding_guess && [" ", guessMark()]),
        h(nans ? "td.number.bad" : "td.number.muted", whole(nans)),
        h(
          "td.wide",
          h(
            "span.indices",
            assumed && h("span.pill.warn", { title: ASSUMED }, "assumed"),
            sampleLinks(indices.slice(0, MOST_INDICES), sampleLink),
            indices.length > MOST_INDICES &&
              h("a.muted", { href: linkFrom(values) }, `and ${whole(indices.length - MOST_INDICES)} more`),
            skipped.length > 0 && h("span.warn", `${whole(skipped.length)} skipped`),
            repeated > 0 && h("span.warn", `${whole(repeated)} repeated`),
          ),
        ),
      );
    } catch (error) {
      Object.assign(self, { isDone: true, hasFailed: true });
      after(h("td.warn", { colSpan: 4 }, visible(error.message.split("\n")[0].slice(0, 200))));
    }
  };
  return self;
}

function summed(lines) {
  const done = lines.filter((one) => one.isDone).length;
  const those = (kind, words, key) => {
    const found = lines.filter((one) => one[key]);
    const links = found
      .slice(0, MOST_NAMED)
      .map(({ rank, name }) => [" ", h("a", { href: name.firstChild.href }, rank)]);
    return (
      found.length > 0 &&
      h(`span.${kind}`, `${words} on ${found.length > 1 ? "ranks" : "rank"}`, links, found.length > MOST_NAMED && " …")
    );
  };
  return [
    h(
      "span",
      done < lines.length && `${whole(done)} of `,
      counted(lines.length, "rank"),
      done < lines.length && " loaded",
    ),
    those("bad", "NaNs", "hasNans"),
    those("warn", "skips", "hasSkips"),
    those("warn", "no batch", "hasFailed"),
  ];
}
