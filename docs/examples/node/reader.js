// A batchwire client for Node, written to docs/protocol.md. It reconnects, and misses and repeats nothing.
//
//   npm install && node reader.js http://127.0.0.1:8470 train '{"batch_size": 8, "shuffle": true}'

import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";
import { inspect } from "node:util";
import { decodeMultiStream } from "@msgpack/msgpack";

const TYPED = {
  bool: Uint8Array, uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  float32: Float32Array, float64: Float64Array,
};

/** An answer that another try would not change. */
export class Refusal extends Error {}

function failure({ code, message }) {
  return code === "unavailable" ? new Error(message) : new Refusal(message);
}

function array([, dtype, shape], bytes) {
  // The copy aligns the bytes. A dtype that JavaScript lacks stays as bytes.
  return { dtype, shape, data: new (TYPED[dtype] ?? Uint8Array)(new Uint8Array(bytes).buffer) };
}

function build(node, arrays) {
  if (Array.isArray(node)) return node.map((child) => build(child, arrays));
  if (node?.t === undefined) return node;
  if (node.t === "array" || node.t === "scalar") return arrays[node.i];
  if (node.t === "int") return node.v.startsWith("-") ? -BigInt(node.v.slice(1)) : BigInt(node.v);
  const values = build(node.v, arrays);
  return node.k ? Object.fromEntries(build(node.k, arrays).map((key, i) => [key, values[i]])) : values;
}

/** One connection's frames, each with its arrays. */
async function* frames(url, body, token) {
  const response = await fetch(`${url}/v1/sessions`, {
    method: "POST",
    headers: {
      accept: "application/msgpack",
      "content-type": "application/json",
      ...(token && { authorization: `Bearer ${token}` }),
    },
    body: JSON.stringify(body),
  });
  if (!response.ok) {
    const code = response.status > 500 ? "unavailable" : "error"; // A proxy's answer is not JSON.
    throw failure(await response.json().catch(() => ({ code, message: `HTTP ${response.status}` })));
  }
  let header, arrays;
  for await (const item of decodeMultiStream(response.body)) {
    if (header) arrays.push(array(header.arrays[arrays.length], item));
    else [header, arrays] = [item, []];
    if (arrays.length === (header.arrays?.length ?? 0)) {
      yield [header, arrays];
      header = undefined;
    }
  }
}

/** Yields {step, indices, batch} for each step of one epoch. `settings` holds batch_size, shuffle and the like. */
export async function* epoch(url, dataset, settings = {}, { number = 0, token, retryFor = 300 } = {}) {
  let cursor = { epoch: number }, step = 0, probe, giveUpAt;
  for (;;) {
    try {
      // A JavaScript number would round a 64-bit seed, so the cursor goes back without its own.
      const body = { dataset, ...settings, cursor: { ...cursor, seed: null }, start: step };
      for await (const [header, arrays] of frames(url, body, token)) {
        if (header.type === "start") {
          const sameProbe = Object.entries(probe ?? {}).every(([key, digest]) => (header.probe[key] ?? digest) === digest);
          const same = sameProbe && JSON.stringify(header.cursor) === JSON.stringify(cursor);
          if (probe !== undefined && !same) throw new Refusal("The server now makes other batches.");
          ({ cursor, probe } = header);
        } else if (header.type === "batch") {
          if (header.step !== step) throw new Refusal(`Step ${step} was due, not ${header.step}.`);
          [step, giveUpAt] = [step + 1, undefined];
          yield { step: header.step, indices: header.indices, batch: build(header.tree, arrays) };
        } else if (header.type === "end") {
          return;
        } else if (header.type === "error") {
          throw failure(header);
        }
      }
      throw new Error("The stream was cut before its end frame.");
    } catch (error) {
      giveUpAt ??= Date.now() + 1000 * retryFor;
      if (error instanceof Refusal || probe === undefined || Date.now() > giveUpAt) throw error;
      await sleep(500);
    }
  }
}

if (process.argv[1] && import.meta.url === pathToFileURL(process.argv[1]).href) {
  const [url, dataset, settings = "{}"] = process.argv.slice(2);
  const options = { token: process.env.BATCHWIRE_TOKEN };
  for await (const { step, batch } of epoch(url, dataset, JSON.parse(settings), options)) {
    console.log(`step ${step}`, inspect(batch, { depth: 4, maxArrayLength: 8 }));
  }
}
