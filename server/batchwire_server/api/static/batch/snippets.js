// The batch or sample on show, as a trainer's Python and as a curl line.

import { curl, word } from "../curl.js";
import { $, fill } from "../dom.js";
import { fromText, isNamespace, python, readable, typed } from "../literals.js";

const text = (value) => python(JSON.stringify(value));
const address = (path) => new URL(path, location.href).href;

const literal = (value) => python(typed("A value", JSON.stringify(value)));

/**
 * Call it once the server has taken these values. `query` is that of the batch's request, and `read` has the settings
 * of its session, if any.
 */
export function showBatchSnippets(dataset, batch, path, query, read) {
  show(program(dataset, batch, query, read), path, query);
}

/** A trainer gets only batches, so there is no Python for a sample. */
export const showSampleSnippets = (path, query) => show("", path, query);

function show(code, path, query) {
  const values = Object.entries(query).map(([name, value]) => `--data-urlencode ${word(`${name}=${value}`)}`);
  fill($("curl"), curl("-G", word(address(path)), ...values));
  fill($("python"), code).parentElement.hidden = !code;
  fill($("snippets").querySelector("summary"), code ? "Python and curl" : "curl");
  $("snippets").hidden = false;
}

function program(dataset, batch, { params, code, epoch, ...query }, read) {
  const settings = Object.fromEntries(Object.entries(query).filter(([name]) => name in $("settings").elements));
  const entries = argumentsOf(fromText(read?.params_text ?? params));
  const { sampler, ...others } = read ? { ...read.arguments, rank: batch.rank } : settings;
  const drawn =
    typeof sampler === "string" ? text(sampler) : sampler === null ? "sampler" : sampler && samplerOf(sampler);
  const given = [
    text(address(".").replace(/\/$/, "")),
    text(dataset),
    ...(entries ? [`params={${entries}}`] : []),
    ...(drawn ? [`sampler=${drawn}`] : []),
    ...Object.entries(others).map(([name, value]) => `${name}=${setting(String(value))}`),
  ];
  const kind = sampler?.kind && /^\w+Sampler/.exec(drawn)?.[0];
  return [
    entries.includes("Namespace(") && "from argparse import Namespace",
    entries.includes("Path(") && "from pathlib import Path",
    kind && `from torch.utils.data import ${kind}`,
    "from batchwire import RemoteLoader",
    code && "# A new loader takes the newest code.",
    sampler === null && `# sampler must be the trainer's own: ${read.sampler}`,
    `loader = RemoteLoader(${given.join(", ")})`,
    read?.state_text
      ? `loader.load_state_dict(${python(typed("The state", read.state_text))})`
      : batch.epoch > 0 && `loader.set_epoch(${batch.epoch})`,
    `batch = loader.peek(${batch.step})`,
  ]
    .filter(Boolean)
    .join("\n");
}

function samplerOf({
  kind,
  size,
  num_samples: draws,
  replacement,
  indices,
  weights,
  index_list: list,
  index_range: range,
}) {
  if (kind === "weighted")
    return `WeightedRandomSampler(${literal(weights.map(Number))}, ${draws}, replacement=${literal(replacement)})`;
  if (kind === "random")
    return `RandomSampler(range(${size}), replacement=${literal(replacement)}, num_samples=${draws})`;
  if (kind === "subset") return `SubsetRandomSampler(${literal(indices)})`;
  return list ? literal(list) : range ? `range(${range.join(", ")})` : `SequentialSampler(range(${size}))`;
}

const setting = (value) => python(typed("A setting", value));

function argumentsOf(params) {
  const roots = new Set([...params.keys()].map((name) => name.split(".")[0]));
  const entry = (root) => {
    if (params.has(root) && !isNamespace(params.get(root))) return python(params.get(root));
    const attributes = readable(params)
      .filter(([name]) => name.startsWith(`${root}.`))
      .map(([name, value]) => [name.slice(root.length + 1), python(value)]);
    const written = ([name, value]) =>
      /^[a-z_]\w*$/i.test(name) && name !== "lambda" ? `${name}=${value}` : `**{${text(name)}: ${value}}`;
    return `Namespace(${attributes.map(written).join(", ")})`;
  };
  return [...roots].map((root) => `${text(root)}: ${entry(root)}`).join(", ");
}
