// Answers each line of JSON with another: what a model class of transformers.js gives for tensors.
import { basename, dirname } from "node:path";
import { createInterface } from "node:readline";
import * as transformers from "@huggingface/transformers";
import { encoded } from "./encoding.mjs";

transformers.env.allowRemoteModels = false;
console.log = console.error;

function tensor({ type, dims, values }) {
  return new transformers.Tensor(type, type === "int64" ? values.map(BigInt) : values, dims);
}

async function answer({ kind, folder, inputs }) {
  transformers.env.localModelPath = dirname(folder);
  const model = await transformers[kind].from_pretrained(basename(folder));
  const feeds = Object.entries(inputs).map(([name, value]) => [name, tensor(value)]);
  const outputs = await model(Object.fromEntries(feeds));
  await model.dispose();
  return { outputs: encoded(outputs) };
}

for await (const line of createInterface({ input: process.stdin })) {
  const reply = await answer(JSON.parse(line)).catch((error) => ({ error: error.stack }));
  process.stdout.write(JSON.stringify(reply) + "\n");
}
