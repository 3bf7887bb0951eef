// Answers each line of JSON with another: the tokens that a vision-language model of
// transformers.js writes about a picture, and the tensors that its processor made of that.
import { basename, dirname } from "node:path";
import { createInterface } from "node:readline";
import {
  AutoModelForImageTextToText,
  AutoProcessor,
  env,
  RawImage,
} from "@huggingface/transformers";
import { encoded } from "./encoding.mjs";

env.allowRemoteModels = false;
console.log = console.error;

async function answer({ folder, chat, picture, options }) {
  env.localModelPath = dirname(folder);
  const processor = await AutoProcessor.from_pretrained(basename(folder));
  const model = await AutoModelForImageTextToText.from_pretrained(basename(folder));
  const prompt = processor.apply_chat_template(chat, { add_generation_prompt: true });
  const inputs = await processor(prompt, [await RawImage.read(picture)]);
  const { input_ids, attention_mask, pixel_values, pixel_attention_mask } = inputs;
  const feeds = encoded({ input_ids, attention_mask, pixel_values, pixel_attention_mask });
  const tokens = await model.generate({ ...inputs, ...options });
  await model.dispose();
  return { result: tokens.tolist()[0].slice(input_ids.dims[1]).map(Number), feeds };
}

for await (const line of createInterface({ input: process.stdin })) {
  const reply = await answer(JSON.parse(line)).catch((error) => ({ error: error.stack }));
  process.stdout.write(JSON.stringify(reply) + "\n");
}
