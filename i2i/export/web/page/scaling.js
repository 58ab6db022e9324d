// Runs a model at its working size, and applies its change to the full-size image.
// It follows i2i/runtime/scaling.py, and has its own filter because each browser's differs.

import { copyImage } from "./pixels.js";

const FILTER_RADIUS = 2;
const STROKE_SIZE_RANGE = [0.5, 16];

/** Returns [width, height]. `info` is that of i2i.json. */
export function computeWorkingSize({ width, height }, info, { scale = "auto", strokeSize = 1 }) {
  const [minStrokeSize, maxStrokeSize] = STROKE_SIZE_RANGE;
  if (!(Number.isFinite(strokeSize) && strokeSize >= minStrokeSize && strokeSize <= maxStrokeSize)) {
    throw new RangeError(`strokeSize=${strokeSize} is out of range; give ${minStrokeSize} to ${maxStrokeSize}`);
  }
  const autoLimit = (info.kind === "subject" && info.training_scale) || Infinity;
  const maxShortEdge = scale === "auto" ? autoLimit : scale === "full" ? Infinity : scale;
  if (!(typeof maxShortEdge === "number" && maxShortEdge >= 8)) {
    throw new RangeError(`scale=${scale} is invalid; give "auto", "full" or a short edge of 8 pixels or more`);
  }
  const factor = strokeSize * Math.max(1, Math.min(width, height) / maxShortEdge);
  return [width, height].map((length) => Math.max(1, Math.round(length / factor)));
}

/** `run` is an engine's, and like it this may consume `image`. */
export async function translateAtSize(run, image, [width, height], info) {
  if (width === image.width && height === image.height) return run(image);
  const resized = resizeBicubic(image, width, height);
  const change = new Float32Array((await run(copyImage(resized))).data);
  let base = image.data;
  let resizedBase = resized.data;
  // Otherwise the color detail that resizing removed would be added back.
  if (info.input_channels === 1 || info.output_channels === 1) [base, resizedBase] = [base, resizedBase].map(toLuma);
  for (let index = 0; index < change.length; index++) change[index] -= resizedBase[index];
  const result = resampleImage({ data: change, width, height }, image.width, image.height);
  for (let index = 0; index < result.length; index++) result[index] += base[index];
  return new ImageData(new Uint8ClampedArray(result), image.width);
}

/** The result's alpha is unspecified. */
export function resizeBicubic(image, width, height) {
  if (width === image.width && height === image.height) return image;
  return new ImageData(new Uint8ClampedArray(resampleImage(image, width, height)), width);
}

function toLuma(data) {
  const result = new Float32Array(data.length);
  for (let index = 0; index < data.length; index += 4) {
    const luma = 0.299 * data[index] + 0.587 * data[index + 1] + 0.114 * data[index + 2]; // BT.601
    result[index] = result[index + 1] = result[index + 2] = luma;
  }
  return result;
}

/** Bicubic resampling of the first three of four channels, into floats. */
function resampleImage({ data, width, height }, newWidth, newHeight) {
  // Both passes then see one array type, which keeps their compiled code specialized.
  const floats = data instanceof Float32Array ? data : new Float32Array(data);
  return resampleAndTranspose(resampleAndTranspose(floats, width, newWidth), height, newHeight);
}

/** Maps [rows, length, 4] to [newLength, rows, 4]. */
function resampleAndTranspose(source, length, newLength) {
  const rowCount = source.length / (4 * length);
  const result = new Float32Array(4 * newLength * rowCount);
  for (let position = 0; position < newLength; position++) {
    const { start, weights } = computeFilter(position, length, newLength);
    for (let row = 0; row < rowCount; row++) {
      let red = 0, green = 0, blue = 0;
      for (let tap = 0, offset = 4 * (row * length + start); tap < weights.length; tap++, offset += 4) {
        red += weights[tap] * source[offset];
        green += weights[tap] * source[offset + 1];
        blue += weights[tap] * source[offset + 2];
      }
      const offset = 4 * (position * rowCount + row);
      result[offset] = red;
      result[offset + 1] = green;
      result[offset + 2] = blue;
    }
  }
  return result;
}

/** Keys's kernel with a = -0.5, widened when shrinking and renormalized at the borders. */
function computeFilter(position, length, newLength) {
  const center = ((position + 0.5) * length) / newLength;
  const stretch = Math.max(1, length / newLength);
  const start = Math.max(0, Math.round(center - FILTER_RADIUS * stretch));
  const end = Math.min(length, Math.round(center + FILTER_RADIUS * stretch));
  const weights = new Float64Array(end - start).map((_, tap) => {
    const x = Math.min(Math.abs(start + tap + 0.5 - center) / stretch, FILTER_RADIUS);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
  });
  const total = weights.reduce((sum, weight) => sum + weight);
  return { start, weights: weights.map((weight) => weight / total) };
}
