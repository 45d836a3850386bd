// Calls a model for `tosakit verify` and `bench`. A request and its answer are each a line of JSON.
import { createInterface } from "node:readline";

let model, run;

const decoded = ({ type, shape, data }) => ({
  shape,
  data: new globalThis[type](new Uint8Array(Buffer.from(data, "base64")).buffer),
});
const encoded = (y) => ({ shape: y.shape, data: Buffer.from(y.buffer).toString("base64") });

/** A language model starts a new text whenever its cache is full. */
function restarting(inputs) {
  try {
    run(...inputs);
  } catch {
    model.reset();
    run(...inputs);
  }
}

const requests = {
  async load({ module, wasm, signature }) {
    model = await (await import(module)).load(wasm);
    run = model.signatures[signature].run;
  },
  reset: () => model.reset(),
  run: ({ inputs }) => run(...inputs.map(decoded)).map(encoded),
  time({ inputs, seconds }) {
    const [given, samples, deadline] = [inputs.map(decoded), [], performance.now() + 1000 * seconds];
    do {
      const start = performance.now();
      restarting(given);
      samples.push((performance.now() - start) / 1000);
    } while (performance.now() < deadline);
    return samples;
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  try {
    console.log(JSON.stringify({ result: (await requests[request.kind](request)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.message }));
  }
}
