// Translates a camera stream or an image file, and draws the input and the output on two canvases.

import { openCamera } from "./camera.js";
import { fetchBytes, readManifest } from "./site-files.js";
import { openTranslator, pixelsOf, tryOpenWebGpuTranslator } from "./translator.js";

const $ = (id) => document.getElementById(id);
const FPS_WINDOW_FRAMES = 20;
const MENU_DEBOUNCE_MS = 200;
const DEFAULT_IMAGE_SIZE = 1280;
// WebGPU's runtime is a large download, so it is loaded only once the kernels take this long.
const WEBGPU_THRESHOLDS_MS = { frame: 50, image: 2000 };
const STATUS_LABELS = { busy: "Translating…", done: "After", failed: "Not translated" };

const requestedBackend = new URLSearchParams(location.search).get("backend") ?? "auto";
const maxSizes = { image: DEFAULT_IMAGE_SIZE }; // the limit on width and height, by kind of source
let translator = null;
let isLoading = false;
let canTryWebGpu = false;
// { kind, name, drawable, close, startTimes }. `startTimes` exists only while the camera runs.
// A change of settings replaces it with a copy, and results for any other object are discarded.
let activeSource = null;
let pendingInput = null; // the file or camera that is being opened; only the latest one is used
let isRendering = false;
let hasPendingRender = false;
let renderTimer;

const isLive = (source = activeSource) => Boolean(source?.startTimes);

function showError(cause, remedy) {
  $("error").textContent = `${cause}; ${remedy}.`;
}

function setStatus(status) {
  $("comparison").dataset.status = status;
  $("after-label").textContent = STATUS_LABELS[status];
  if (status !== "done") $("timing").textContent = status === "busy" ? STATUS_LABELS.busy : "";
  updateSaveButton();
}

function updateSaveButton() {
  $("save").disabled = $("comparison").dataset.status !== "done" || pendingInput !== null;
}

function setPendingInput(input) {
  pendingInput = input;
  updateSaveButton();
}

function getMaxSize(kind) {
  if (maxSizes[kind] || !translator) return maxSizes[kind] ?? 640;
  if (translator.backend === "webgpu") return 640;
  if (!translator.isCompiled) return 320;
  return translator.threads > 1 ? 640 : 480;
}

function setSource(source, delayMs = 0) {
  if (activeSource?.drawable !== source.drawable) activeSource?.close();
  activeSource = source;
  $("camera").textContent = isLive() ? "Stop camera" : "Start camera";
  $("size").value = getMaxSize(source.kind);
  if (!translator && !isLoading) return setStatus("failed"); // the load error and its Retry stay
  $("error").textContent = "";
  setStatus("busy");
  hasPendingRender = false;
  clearTimeout(renderTimer);
  renderTimer = setTimeout(requestRender, delayMs);
}

/** Only one translation is in flight, and only the latest request waits for it. */
async function requestRender() {
  hasPendingRender = true;
  if (isRendering) return;
  isRendering = true;
  while (hasPendingRender && translator && activeSource) {
    hasPendingRender = false;
    const source = activeSource;
    await renderSource(source).catch((error) => {
      if (activeSource !== source) return;
      stopCamera(`Cannot translate this input (${error.message ?? error})`, "choose a smaller size");
    });
  }
  isRendering = false;
}

async function renderSource(source) {
  const { kind, drawable, startTimes } = source;
  const [width, height] = computeDisplaySize(drawable, getMaxSize(kind));
  const startTime = performance.now();
  const input = pixelsOf(drawable, width, height);
  if (kind === "image") drawComparison(input, input);
  const output = await translator.translate(input, { strokeSize: Number($("stroke-size").value) });
  if (activeSource !== source) return;
  drawComparison(input, output);
  setStatus("done");

  const elapsedMs = performance.now() - startTime;
  const statistics = [`${width}×${height}`, `${Math.round(elapsedMs)} ms`];
  if (startTimes?.length) {
    const fps = (1000 * startTimes.length) / (startTime - startTimes[0]);
    statistics.push(`${fps.toFixed(1)} FPS`);
  }
  $("timing").textContent = statistics.join(" · ");
  const isWarm = startTimes?.push(startTime) > FPS_WINDOW_FRAMES;
  if (isWarm) startTimes.shift();
  if (elapsedMs > WEBGPU_THRESHOLDS_MS[isWarm ? "frame" : "image"]) switchToWebGpu();
}

/** Returns [width, height] of `drawable`, scaled down so that neither exceeds `maxSize`. */
function computeDisplaySize(drawable, maxSize = Infinity) {
  const size = [drawable.videoWidth ?? drawable.width, drawable.videoHeight ?? drawable.height];
  const scale = Math.min(1, maxSize / Math.max(...size));
  return size.map((length) => Math.max(1, Math.round(length * scale)));
}

function drawComparison(input, output) {
  for (const [id, image] of Object.entries({ before: input, after: output })) {
    Object.assign($(id), { width: image.width, height: image.height });
    $(id).getContext("2d").putImageData(image, 0, 0);
  }
  $("comparison").style.setProperty("--aspect-ratio", input.width / input.height);
  $("comparison").hidden = false;
  hideButton($("placeholder"), $("split"));
}

function hideButton(button, nextFocus) {
  if (document.activeElement === button) nextFocus.focus();
  button.hidden = true;
}

async function openImageFile(file) {
  if (!file) return;
  setPendingInput(file);
  // The bitmap has its EXIF orientation applied, and is drawn in sRGB.
  const drawable = await createImageBitmap(file).catch(() => null);
  if (pendingInput !== file) return drawable?.close();
  setPendingInput(null);
  const name = file.name.replace(/\.[^.]*$/, "") || "image";
  if (drawable) return setSource({ kind: "image", name, drawable, close: () => drawable.close() });
  showError(`Cannot read ${file.name}`, "choose a valid JPEG, PNG, WebP or AVIF image that is not too large");
}

async function openSample() {
  setPendingInput("sample");
  const result = await fetchBytes("sample.jpg").catch((error) => error);
  if (pendingInput !== "sample") return;
  if (!(result instanceof Error)) return openImageFile(new File([result], "sample.jpg"));
  setPendingInput(null);
  showError(`Cannot open the sample (${result.message})`, "try again, or choose an image");
}

/** The button is never disabled, because that would take the keyboard focus from it. */
async function startCamera() {
  if (pendingInput === "camera" || (!translator && !isLoading)) return;
  setPendingInput("camera");
  const onEnded = () => stopCamera("The camera stopped", "check its connection");
  const result = await openCamera({ onFrame: requestRender, onEnded }).catch((error) => error);
  if (pendingInput !== "camera") return result.close?.();
  setPendingInput(null);
  if (result instanceof Error) return showError(`Cannot use the camera (${result.message})`, result.remedy);
  setSource({ kind: "camera", ...result, startTimes: [] });
  if (!translator && !isLoading) stopCamera();
}

/** The last frame becomes a still, which the menus and Save then apply to. */
function stopCamera(errorCause, errorRemedy) {
  if (isLive()) {
    const drawable = new OffscreenCanvas(...computeDisplaySize(activeSource.drawable));
    drawable.getContext("2d").drawImage(activeSource.drawable, 0, 0);
    setSource({ kind: "camera", drawable, close: () => {} });
  }
  if (!errorCause) return;
  clearTimeout(renderTimer);
  hasPendingRender = false;
  setStatus("failed");
  showError(errorCause, errorRemedy);
}

function applySettings(delayMs = MENU_DEBOUNCE_MS) {
  if (activeSource) setSource({ ...activeSource, startTimes: isLive() ? [] : undefined }, delayMs);
}

function setTranslator(newTranslator) {
  translator?.close();
  translator = newTranslator;
  const { title, backend, threads, hasStrokeSize } = translator;
  document.title = $("title").textContent = title;
  $("stroke-size-label").hidden = !hasStrokeSize;
  const unit = threads > 1 ? "threads" : "thread";
  $("engine").textContent = backend === "webgpu" ? "WebGPU" : `WebAssembly, ${threads} ${unit}`;
}

async function loadModel() {
  isLoading = true;
  hideButton($("retry"), $("camera"));
  $("error").textContent = "";
  $("engine").textContent = "Loading the model…";
  try {
    canTryWebGpu = requestedBackend === "auto" && Boolean((await readManifest()).kernelVersion);
    setTranslator(await openTranslator(canTryWebGpu ? "wasm" : requestedBackend));
    applySettings(0);
  } catch (error) {
    $("engine").textContent = "";
    $("retry").hidden = false;
    stopCamera(`Cannot load the model (${error.message ?? error})`, "retry, or check that the whole directory is served");
  }
  isLoading = false;
}

async function switchToWebGpu() {
  if (!canTryWebGpu) return;
  canTryWebGpu = false;
  const gpuTranslator = await tryOpenWebGpuTranslator();
  if (!gpuTranslator) return;
  setTranslator(gpuTranslator);
  $("size").value = getMaxSize(activeSource.kind);
}

function saveTranslation() {
  const localTime = new Date().toLocaleString("sv").replace(" ", "-").replaceAll(":", ""); // 2030-12-31-235959
  const download = `${activeSource.name ?? `camera-${localTime}`}-${translator.title}.png`;
  $("after").toBlob((blob) => {
    const href = URL.createObjectURL(blob);
    Object.assign(document.createElement("a"), { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}

$("camera").onclick = () => (isLive() ? stopCamera() : startCamera());
$("choose-file").onclick = $("placeholder").onclick = () => $("file").click();
$("sample").onclick = openSample;
$("retry").onclick = loadModel;
$("save").onclick = saveTranslation;
$("file").onchange = ({ target }) => {
  openImageFile(target.files[0]);
  target.value = ""; // otherwise choosing the same file again fires no event
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  openImageFile(event.dataTransfer.files[0]);
};
document.onpaste = (event) => openImageFile(event.clipboardData.files[0]);
$("size").onchange = ({ target }) => {
  for (const kind of activeSource ? [activeSource.kind] : ["camera", "image"]) {
    maxSizes[kind] = Number(target.value);
  }
  applySettings();
};
$("stroke-size").onchange = () => applySettings();
$("split").oninput = ({ target }) => $("comparison").style.setProperty("--split", `${target.value}%`);

$("file-url-warning").hidden = true;
$("size").value = DEFAULT_IMAGE_SIZE;
$("stroke-size").value = 1; // Firefox restores a menu on reload
loadModel();
