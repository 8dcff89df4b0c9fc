// From a link to the dataset that it names, in the variant that it names.

import { datasetPath, get, post } from "./api.js";
import { fromText } from "./literals.js";

export function targetOf(targets, name = "") {
  const gives = (one) => one.name === name || one.datasets.includes(name);
  const mayGive = (one) =>
    name.startsWith(`${one.name}.`) && (one.open.length || !one.datasets.length || one.variants.length);
  return targets.find(gives) ?? targets.filter(mayGive).sort((one, other) => other.name.length - one.name.length)[0];
}

/** How a link's session read its step. A sample is looked for as the epoch ended. */
export const settingsOfSession = ({ session, epoch, step, sample }, signal) =>
  get(`v1/sessions/${encodeURIComponent(session)}/settings`, { epoch, step: sample ? "" : step || 0 }, signal);

/** The link's `params` and `code`. One that names only a session stands for that session's. */
export async function variantOf(here) {
  const { params = "", code = "", session } = here;
  const found = session && !params && (await settingsOfSession(here).catch(() => null));
  return found ? { params: found.params_text || "{}", code: code || found.code } : { params, code };
}

/** Whether this is what the server built at its start, which costs nothing to look at. */
export const isDefault = (target, { params, code }) =>
  ["", "{}"].includes(params) && !code && target.datasets.length > 0;

/** Builds the variant where the server has none. It gives the server's own text for it, and its datasets. */
export async function build(target, { params, code }, signal) {
  fromText(params);
  const body = `{"name":${JSON.stringify(target.name)},"code":${JSON.stringify(code)},"params":${params || "{}"}}`;
  const built = await post("v1/variants", body, signal);
  if (code && built.code !== code)
    throw new Error("The server no longer has the version of the code that this link names.");
  const now = (await get("v1/variants", {}, signal)).find((one) => one.name === target.name);
  const names = (listing(now, built) ?? now).datasets;
  const query = { params: built.params, code: built.code };
  return { ...query, datasets: await Promise.all(names.map((name) => get(datasetPath(name), query, signal))) };
}

export const listing = (target, { params, code }) =>
  target.variants.find((one) => one.params_text === params && one.code === code && one.datasets.length);
