// A function's open arguments, the form that chooses their values, and the variants that the server has.

import { link, place } from "./api.js";
import { $, fill, h, problem, refresh, visible, whole } from "./dom.js";
import { fromText, isNamespace, listed, python, readable, toText, typed } from "./literals.js";

const form = $("arguments");
let shown = { target: null, text: "", params: new Map(), rows: [] };

function leniently(text) {
  try {
    return fromText(text);
  } catch {
    return new Map(); // The request with this text says what is wrong with it.
  }
}

/** What is being typed stays, unless the link's parameters or the function's arguments have changed. */
export function showParameters(target, text) {
  const signature = (one) => JSON.stringify([one?.name, one?.open, one?.required, one?.defaults_text]);
  $("parameters").hidden = !(target.open.length || target.variants.length || text || !target.datasets.length);
  if (signature(target) === signature(shown.target) && text === shown.text) return;
  const [params, defaults] = [leniently(text), leniently(target.defaults_text)];
  const given = new Map(readable(params));
  const isSpread = (name) => [...given.keys()].some((one) => one.startsWith(`${name}.`));
  const rows = [...new Set([...target.open.filter((name) => !isSpread(name)), ...given.keys()])].map((name) => {
    const isRequired = target.required.includes(name.split(".")[0]) && !params.has(name);
    const placeholder = defaults.has(name) ? python(defaults.get(name)) : isRequired ? "required" : "";
    const value = given.has(name) ? python(given.get(name)) : "";
    return [name, h("input", { placeholder, defaultValue: value, spellcheck: false, autocomplete: "off" })];
  });
  shown = { target, text, params, rows };
  fill($("function"), "of ", h("code", target.name));
  fill(
    $("argument-fields"),
    rows.map(([name, input]) => h("label", visible(name), input)),
  );
  $("another").value = "";
}

/** A message, or an error, about the variant that the link names. */
export function showState(state) {
  fill($("variant-state"), state instanceof Error ? problem(state.message) : state && h("p.muted", state));
}

export function showVariants(target, chosen, newest) {
  const rows = target.variants.map(({ params_text: params, code, datasets, idle_seconds: idle }) => {
    const isEarlier = code !== "" && code !== newest;
    const dataset = datasets.includes(chosen.dataset) ? chosen.dataset : target.name;
    const href = link({ dataset, params: params || "{}", code: isEarlier ? code : "" });
    const ariaCurrent = String(params === chosen.params && code === chosen.code);
    const state = datasets.length
      ? h("span.pill.muted", idle ? `idle for ${whole(idle)} s` : "in use")
      : h("span.pill.warn", "building");
    const name = visible(listed(params)) || "the defaults";
    return h(
      "li",
      h("a.clip", { href, ariaCurrent, title: name }, h("code", name)),
      isEarlier && h("span.pill.warn", "earlier code"),
      state,
    );
  });
  refresh($("variants"), rows);
}

function entered() {
  const { params, rows } = shown;
  const values = new Map(params);
  for (const [name, input] of rows) {
    if (input.value === input.defaultValue) continue; // Untouched, it keeps its very text.
    if (input.value.trim()) values.set(name, typed(name, input.value.trim()));
    else values.delete(name);
  }
  if ($("another").value.trim()) {
    const [, name, text] = /^\s*([^=\s]+)\s*=(.*)$/.exec($("another").value) ?? [];
    if (!name) throw new Error("Write another parameter as name=value, such as args.size=224.");
    values.set(name, typed(name, text.trim()));
  }
  // The marker of a namespace whose attributes have all been cleared goes with them.
  const holds = (all, root) => readable(all).some(([name]) => name.startsWith(`${root}.`));
  return new Map(
    [...values].filter(([name, value]) => !isNamespace(value) || holds(values, name) || !holds(params, name)),
  );
}

form.onsubmit = (event) => {
  event.preventDefault();
  try {
    // A session and a version of the code belong to the parameters that are being left.
    const { dataset = shown.target.name, session, job, code, row, mark, ...others } = place();
    if (session) delete others.rank;
    const values = entered();
    const params = values.size || !shown.target.datasets.length ? toText(values) : "";
    const target = link({ dataset, ...others, params });
    if (target === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
    else location.hash = target;
  } catch (error) {
    showState(error);
  }
};
