// The batch on show, as a trainer's Python and as a curl line.

import { hasToken } from "./api.js";
import { $, fill } from "./dom.js";
import { fromText, isNamespace, python, readable, typed } from "./literals.js";

const text = (value) => python(JSON.stringify(value));
const word = (value) => `'${value.replaceAll("'", "'\\''")}'`;
const address = (path) => new URL(path, location.href).href;

/** Call it once the server has taken these values. `query` is that of the batch's request. */
export function showSnippets(dataset, step, path, query) {
  const token = hasToken() ? ['-H "Authorization: Bearer $BATCHWIRE_TOKEN"'] : [];
  const values = Object.entries(query).map(([name, value]) => `--data-urlencode ${word(`${name}=${value}`)}`);
  fill($("curl"), ["curl -G", ...token, word(address(path)), ...values].join(" "));
  fill($("python"), program(dataset, step, query));
}

function program(dataset, step, { params, code, session, epoch, ...settings }) {
  const entries = argumentsOf(fromText(params));
  const given = [
    text(address(".").replace(/\/$/, "")),
    text(dataset),
    ...(entries ? [`params={${entries}}`] : []),
    ...Object.entries(settings).map(([name, value]) => `${name}=${name === "sampler" ? text(value) : setting(value)}`),
  ];
  const batch = [Number(epoch) > 0 && `loader.set_epoch(${setting(epoch)})`, `batch = loader.peek(${step})`];
  return [
    entries.includes("Namespace(") && "from argparse import Namespace",
    entries.includes("Path(") && "from pathlib import Path",
    "from batchwire import RemoteLoader",
    code && !session && "# A new loader takes the newest code.",
    `loader = RemoteLoader(${given.join(", ")})`,
    ...(session ? ["# Add the trainer's sampling settings to get its batches."] : batch),
  ]
    .filter(Boolean)
    .join("\n");
}

const setting = (value) => python(typed("A setting", value));

function argumentsOf(params) {
  const roots = new Set([...params.keys()].map((name) => name.split(".")[0]));
  const entry = (root) => {
    if (params.has(root) && !isNamespace(params.get(root))) return python(params.get(root));
    const attributes = readable(params)
      .filter(([name]) => name.startsWith(`${root}.`))
      .map(([name, value]) => [name.slice(root.length + 1), python(value)]);
    const written = ([name, value]) => (/^[a-z_]\w*$/i.test(name) && name !== "lambda" ? `${name}=${value}` : `**{${text(name)}: ${value}}`);
    return `Namespace(${attributes.map(written).join(", ")})`;
  };
  return [...roots].map((root) => `${text(root)}: ${entry(root)}`).join(", ");
}
