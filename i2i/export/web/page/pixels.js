// Operations on ImageData.

const scratchContext = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });

/** Returns a video, image or canvas as ImageData, resized to `width` and `height`. */
export function pixelsOf(drawable, width, height) {
  Object.assign(scratchContext.canvas, { width, height }); // setting the size also clears it
  scratchContext.imageSmoothingQuality = "high";
  scratchContext.drawImage(drawable, 0, 0, width, height);
  return scratchContext.getImageData(0, 0, width, height);
}

function resizeImage(image, width, height) {
  if (image.width === width && image.height === height) return image;
  const canvas = new OffscreenCanvas(image.width, image.height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return pixelsOf(canvas, width, height);
}

/** Crops the right and bottom of `image`, or pads them by edge replication. */
export function cropOrPadImage(image, width, height) {
  if (image.width === width && image.height === height) return image;
  const result = new ImageData(width, height);
  const [source, target] = [image, result].map(({ data }) => new Uint32Array(data.buffer));
  for (let y = 0; y < height; y++) {
    const rowOffset = Math.min(y, image.height - 1) * image.width;
    for (let x = 0; x < width; x++) target[y * width + x] = source[rowOffset + Math.min(x, image.width - 1)];
  }
  return result;
}

export const copyImage = ({ data, width }) => new ImageData(data.slice(), width);

export function copyAlpha({ data: source }, { data: target }) {
  for (let index = 3; index < source.length; index += 4) target[index] = source[index];
}

/** Inpaints the pixels with alpha 0, which a canvas stores as black, from an image pyramid. */
export function fillTransparentPixels(image) {
  const { data, width, height } = image;
  let visibleCount = 0;
  for (let index = 3; index < data.length; index += 4) visibleCount += data[index] > 0;
  if (visibleCount === 0 || visibleCount === width * height) return image;

  const downsampled = new ImageData(Math.ceil(width / 2), Math.ceil(height / 2));
  const sums = new Uint16Array(downsampled.data.length); // of each 2x2 block; alpha holds the count
  for (let index = 0; index < width * height; index++) {
    if (data[4 * index + 3] === 0) continue;
    const [blockX, blockY] = [(index % width) >> 1, (index / width) >> 1];
    const offset = 4 * (blockY * downsampled.width + blockX);
    for (let channel = 0; channel < 3; channel++) sums[offset + channel] += data[4 * index + channel];
    sums[offset + 3]++;
  }
  sums.forEach((sum, index) => {
    const count = sums[index | 3]; // `index | 3` is the index of the pixel's alpha
    if (count) downsampled.data[index] = index % 4 === 3 ? 255 : sum / count;
  });

  const { data: background } = resizeImage(fillTransparentPixels(downsampled), width, height);
  const filled = data.map((value, index) => (data[index | 3] ? value : background[index]));
  return new ImageData(filled, width);
}
