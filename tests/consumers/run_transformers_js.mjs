// Answers each line of JSON with another: what a pipeline of transformers.js gave, and the first
// call that it made to the graph, so that PyTorch can be given the very same tensors.
import { basename, dirname } from "node:path";
import { createInterface } from "node:readline";
import { env, pipeline, Tensor } from "@huggingface/transformers";
import { encoded } from "./encoding.mjs";

env.allowRemoteModels = false;
console.log = console.error;

async function answer({ task, folder, loading, args, sounds }) {
  env.localModelPath = dirname(folder);
  const pipe = await pipeline(task, basename(folder), loading);
  const session = pipe.model.sessions.model;
  const run = session.run.bind(session);
  let first;
  session.run = async (feeds) => {
    const outputs = await run(feeds);
    first ??= { feeds: encoded(feeds), outputs: encoded(outputs) };
    return outputs;
  };
  const result = await pipe(...(sounds ? [Float32Array.from(sounds), ...args] : args));
  await pipe.dispose();
  return { result: result instanceof Tensor ? result.tolist() : result, ...first };
}

for await (const line of createInterface({ input: process.stdin })) {
  const reply = await answer(JSON.parse(line)).catch((error) => ({ error: error.stack }));
  process.stdout.write(JSON.stringify(reply) + "\n");
}
