// node node-engine.js WIDTH HEIGHT: translates RGBA images from standard input to standard output.

import { readFileSync } from "node:fs";
import { buffer } from "node:stream/consumers";
import { createRunner, selectModuleName } from "./kernel-runner.js";

const readJson = (name) => JSON.parse(readFileSync(name));

try {
  const [width, height] = process.argv.slice(2).map(Number);
  const { translate } = createRunner({
    module: new WebAssembly.Module(readFileSync(selectModuleName())),
    program: readJson("program.json"),
    weightFile: new Uint8Array(readFileSync("weights.bin")).buffer,
    threadCount: 1,
    loadStreamedPlans: () => readJson("streamed.json"),
  });
  const images = await buffer(process.stdin);
  for (let offset = 0; offset < images.length; offset += 4 * width * height) {
    await translate({ data: images.subarray(offset), width, height });
  }
  process.stdout.write(images);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
