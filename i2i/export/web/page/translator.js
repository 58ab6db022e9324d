// The model in this directory as a function from ImageData to ImageData. Any page can import it.

import { openKernelEngine, openOrtEngine } from "./engines.js";
import { copyAlpha, copyImage, cropOrPadImage, fillTransparentPixels } from "./pixels.js";
import { computeWorkingSize, resizeBicubic, translateAtSize } from "./scaling.js";
import { readManifest } from "./site-files.js";

export { pixelsOf } from "./pixels.js";

const MAX_KERNEL_THREADS = 8;
const MAX_ORT_THREADS = 4;

/**
 * `backend` is "webgpu", "wasm", or "auto" for the first of them that works.
 * `threads` limits WebAssembly's thread count.
 * Resolves to { title, backend, threads, isCompiled, hasStrokeSize, translate, close }.
 */
export async function openTranslator(backend = "auto", { threads = Infinity } = {}) {
  if (backend === "auto") return (await tryOpenWebGpuTranslator()) ?? openTranslator("wasm", { threads });
  if (!["webgpu", "wasm"].includes(backend)) {
    throw new Error(`unknown backend "${backend}"; use auto, webgpu or wasm`);
  }
  if (!(threads >= 1)) throw new RangeError(`threads=${threads} is invalid; give 1 or more`);
  const manifest = await readManifest();
  const { title, info, kernelVersion, hasWebGpu } = manifest;
  if (backend === "webgpu" && !hasWebGpu) throw new Error("this site was exported with --no-webgpu");
  const isCompiled = backend === "wasm" && Boolean(kernelVersion);
  const usableCount = backend === "wasm" && crossOriginIsolated ? navigator.hardwareConcurrency : 1;
  const threadCount = Math.min(Math.floor(threads), usableCount, isCompiled ? MAX_KERNEL_THREADS : MAX_ORT_THREADS);
  const engine = await (isCompiled ? openKernelEngine(kernelVersion, threadCount) : openOrtEngine(backend, threadCount));

  const runAtAnySize = wrapWithSizeRule(engine.run, isCompiled ? { smallestSide: manifest.kernelMinSize } : manifest);

  async function translateImage(image, options) {
    const size = computeWorkingSize(image, info, options);
    const output = await translateAtSize(runAtAnySize, fillTransparentPixels(copyImage(image)), size, info);
    copyAlpha(image, output);
    return output;
  }

  let queueTail = Promise.resolve(); // an engine runs one call at a time
  let isClosed = false;
  const enqueue = (task) => (queueTail = queueTail.catch(() => {}).then(task));

  /** `options` is { scale, strokeSize }. */
  async function translate(image, options) {
    if (isClosed) throw new Error("this translator is closed");
    const [imageCopy, optionsCopy] = [copyImage(image), { ...options }]; // the caller may reuse both
    return enqueue(() => translateImage(imageCopy, optionsCopy));
  }

  /** Frees the workers and their memory, after the calls that are queued. */
  async function close() {
    if (isClosed) return;
    isClosed = true;
    await enqueue(engine.close);
  }

  const hasStrokeSize = (isCompiled || !manifest.fixedSide) && ["style", "unknown"].includes(info.kind);
  return { title, backend, threads: threadCount, isCompiled, hasStrokeSize, translate, close };
}

/** Resizes images to a fixed size, or else pads them to one that the model accepts. */
function wrapWithSizeRule(run, { fixedSide, fixedHeight, smallestSide, sizeMultiple = 1 }) {
  const adaptImage = fixedSide ? resizeBicubic : cropOrPadImage;
  const getPaddedLength = (length) => Math.max(smallestSide, Math.ceil(length / sizeMultiple) * sizeMultiple);
  return async (image) => {
    const { width, height } = image;
    const size = fixedSide ? [fixedSide, fixedHeight] : [width, height].map(getPaddedLength);
    return adaptImage(await run(adaptImage(image, ...size)), width, height);
  };
}

/** Resolves to null, with nothing large downloaded, unless the browser has a hardware GPU. */
export async function tryOpenWebGpuTranslator() {
  let translator;
  try {
    const adapter = await navigator.gpu?.requestAdapter();
    // A software adapter is far slower than WebAssembly.
    if (!adapter || adapter.info?.isFallbackAdapter || !(await readManifest()).hasWebGpu) return null;
    translator = await openTranslator("webgpu");
    await translator.translate(new ImageData(32, 32)); // shaders compile on first use
    return translator;
  } catch (error) {
    console.warn("WebGPU failed; falling back to WebAssembly:", error);
    translator?.close();
    return null;
  }
}
