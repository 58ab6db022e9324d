// An engine is { run, close }. `run` takes ImageData of a size that the model accepts, one call at
// a time, and resolves to its translation. It ignores alpha, and may consume its argument.

import { createInvalidFileError, fetchBytes, importModule, resolveUrl } from "./site-files.js";

/** The kernels that i2i compiled for this model, in workers. */
export async function openKernelEngine(version, threadCount) {
  const worker = new Worker(resolveUrl("kernel-worker.js"), { type: "module" });
  const close = () => worker.terminate(); // and with it the workers that it started
  const sendRequest = (message, transfers) =>
    new Promise((resolve, reject) => {
      worker.onmessage = ({ data }) => ("errorMessage" in data ? reject(new Error(data.errorMessage)) : resolve(data));
      worker.onerror = (event) => {
        event.preventDefault();
        reject(new Error("cannot start kernel-worker.js"));
      };
      worker.postMessage(message, transfers);
    });

  async function run({ data, width, height }) {
    const { image } = await sendRequest({ image: { data, width, height } }, [data.buffer]);
    return new ImageData(image.data, width);
  }

  try {
    await sendRequest({ options: { version, threadCount } }, []);
  } catch (error) {
    close();
    throw error;
  }
  return { run, close };
}

let ortFailureCount = 0;

/** onnxruntime-web, with the execution provider `backend`. */
export async function openOrtEngine(backend, threadCount) {
  const model = new Uint8Array(await fetchBytes("model.onnx", { cache: "no-cache" }));
  let ort, session;
  try {
    // The browser and the runtime both cache a failure, so a retry needs a new module URL.
    ort = await importModule(`ort.${backend}.bundle.min.js${ortFailureCount ? `?retry=${ortFailureCount}` : ""}`);
    ort.env.wasm.proxy = backend === "wasm"; // in a worker, so that the page stays responsive
    ort.env.wasm.numThreads = threadCount;
    session = await ort.InferenceSession.create(model, { executionProviders: [backend], logSeverityLevel: 3 });
  } catch (error) {
    ortFailureCount++;
    if (!ort) throw error;
    console.warn("onnxruntime-web failed:", error);
    if (/protobuf parsing/.test(error.message ?? error)) throw createInvalidFileError("model.onnx", error);
    throw new Error(`the ${backend} runtime did not start`, { cause: error });
  }

  async function run({ data, width, height }) {
    const tensor = new ort.Tensor("float32", toPlanes(data), [1, 3, height, width]);
    const { translation } = await session.run({ picture: tensor });
    return new ImageData(fromPlanes(translation.data), width);
  }

  return { run, close: () => session.release() };
}

/** Converts RGBA to NCHW in [0, 1]. */
function toPlanes(data) {
  const pixelCount = data.length / 4;
  const planes = new Float32Array(3 * pixelCount);
  for (let channel = 0; channel < 3; channel++) {
    for (let index = 0; index < pixelCount; index++) {
      planes[channel * pixelCount + index] = data[4 * index + channel] / 255;
    }
  }
  return planes;
}

function fromPlanes(planes) {
  const pixelCount = planes.length / 3;
  const data = new Uint8ClampedArray(4 * pixelCount); // assignment rounds and clamps
  for (let channel = 0; channel < 3; channel++) {
    for (let index = 0; index < pixelCount; index++) {
      data[4 * index + channel] = 255 * planes[channel * pixelCount + index];
    }
  }
  return data;
}
