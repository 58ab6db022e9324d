// A worker that runs the compiled kernels. The first one starts the others, as its thread pool.

import { createRunner, runPoolThread, selectModuleName } from "./kernel-runner.js";
import { createInvalidFileError, fetchBytes, fetchJson } from "./site-files.js";

let runner;

async function loadRunner({ version, threadCount }) {
  // The query keeps a cache from mixing the files of two exports.
  const moduleName = `${selectModuleName()}?v=${version}`;
  const [moduleBytes, program, weightFile] = await Promise.all([
    fetchBytes(moduleName),
    fetchJson(`program.json?v=${version}`),
    fetchBytes(`weights.bin?v=${version}`),
  ]);
  if (weightFile.byteLength !== program.weightFileBytes) throw createInvalidFileError("weights.bin");
  // Unlike compileStreaming, this needs no MIME type from the host.
  const module = await WebAssembly.compile(moduleBytes).catch((error) => {
    throw createInvalidFileError(moduleName, error);
  });
  const loadStreamedPlans = () => fetchJson(`streamed.json?v=${version}`);
  runner = createRunner({ module, program, weightFile, threadCount, loadStreamedPlans });
  // A nested worker cannot start while its parent is blocked in a translation.
  await Promise.all(runner.poolThreads.map(startPoolThread));
}

/** Resolves even if the worker fails to start, because the other threads then steal its tasks. */
function startPoolThread(poolThread) {
  return new Promise((resolve) => {
    const worker = new Worker(import.meta.url, { type: "module" });
    worker.onmessage = resolve;
    worker.onerror = (event) => resolve(event.preventDefault());
    worker.postMessage({ poolThread });
  });
}

onmessage = async ({ data: { poolThread, options, image } }) => {
  if (poolThread) {
    postMessage({});
    return runPoolThread(poolThread);
  }
  try {
    if (options) await loadRunner(options);
    else await runner.translate(image);
    postMessage({ image }, image ? [image.data.buffer] : []);
  } catch (error) {
    postMessage({ errorMessage: error.message });
  }
};
