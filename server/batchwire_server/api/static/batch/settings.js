// The values of a link to a batch or a sample, and the form that changes them.

import { filled, link } from "../api.js";
import { $, fill, h, visible } from "../dom.js";

// All that the server reads as true or false, in any case.
const FLAGS = [
  ["true", /^(true|t|yes|y|on|1)$/i],
  ["false", /^(false|f|no|n|off|0)$/i],
];
const INTEGER = /^\s*([+-]?\d+(?:_\d+)*)(?:\.0+)?\s*$/;
const VIEW_KEYS = [
  ...["dataset", "step", "sample", "job", "ranks", "row", "mark"],
  ...["limit", "rich", "first_row", "only_row", "first_field", "field", "window", "skip_nonfinite"],
];
const form = $("settings");
const controls = [...form.elements].filter((control) => control.name);

function plain(name, value) {
  const control = form.elements[name];
  if (control?.matches?.(".flag")) return FLAGS.find(([, spelling]) => spelling.test(value))?.[0] ?? value;
  const digits = (control?.matches?.("input") || ["sample", "row", "mark"].includes(name)) && INTEGER.exec(value)?.[1];
  return digits ? String(BigInt(digits.replaceAll("_", ""))) : value;
}

/** A link's values, each in one spelling. One that the server does not know stays, so that it can say so. */
export function valuesOf({ dataset, params, code, page, ...others }) {
  const values = filled(Object.fromEntries(Object.entries(others).map(([name, value]) => [name, plain(name, value)])));
  if (!values.session) delete values.job;
  return values;
}

/** Those that choose an epoch's batches. The others say what the page shows of it. */
export const settingsOf = (values) =>
  Object.fromEntries(Object.entries(values).filter(([name]) => !VIEW_KEYS.includes(name)));

/** The link to something else with the same settings. A session may have read that in another variant. */
export const linkFrom = ({ row, mark, ...values }, changes) =>
  link({ ...values, ...(values.session && { params: undefined, code: undefined }), ...changes });

export function fillForm({ defaults, samplers, streamed }, values) {
  const served = { bucket: false, even_batches: true, ...defaults };
  const option = (value, text = value) => h("option", { value }, visible(text));
  for (const select of form.querySelectorAll("select.flag")) {
    fill(select, option("", served[select.name] ? "(yes)" : "(no)"), option("true", "yes"), option("false", "no"));
  }
  fill(
    form.elements.sampler,
    option("", served.sampler ? "(served)" : "(none)"),
    samplers.map((name) => option(name)),
  );
  for (const name of ["batch_size", "seed"]) form.elements[name].placeholder = served[name] ?? "";
  form.elements.epoch.placeholder = values.session ? "latest" : "0";
  for (const control of controls) {
    const value = values[control.name] ?? "";
    if (control.options && ![...control.options].some((one) => one.value === value)) control.append(option(value));
    control.value = value;
  }
  const { dataset, params, session, sample } = values;
  form.elements.step.closest("label").hidden = sample !== undefined;
  $("sampling").hidden = $("sampling").disabled = Boolean(session);
  const own = h("a", { href: link({ dataset, params, sample }) }, "Choose your own");
  fill($("borrowed"), "With the settings of session ", h("code", visible(session)), ". ", own).hidden = !session;
  $("lookup").hidden = streamed;
  $("lookup-index").value = sample ?? "";
}

/** The link that the form now stands for. Whatever has no control is kept. `changed` is the control that was used. */
export function chosen(values, changed) {
  const entered = valuesOf(Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()])));
  const next = {
    ...values,
    ...Object.fromEntries([...new FormData(form).keys()].map((name) => [name, entered[name]])),
  };
  if (changed === "sampler" && next.sampler) next.shuffle = undefined; // They exclude each other.
  if (next.sample === undefined) next.step ??= "0";
  const isSame = controls.every(({ name }) => next[name] === values[name]);
  return isSame ? link(next) : linkFrom(next);
}
