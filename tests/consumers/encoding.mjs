// Tensors as JSON, for `tensors` in consumer_kit.py to read.
export function encoded(tensors) {
  const entries = Object.entries(tensors).filter(([, tensor]) => tensor.location === "cpu");
  return Object.fromEntries(
    entries.map(([name, { type, dims, data }]) => {
      const bytes = Buffer.from(data.buffer, data.byteOffset, data.byteLength);
      return [name, { type, dims, data: bytes.toString("base64") }];
    }),
  );
}
