"""Run an exported model without i2i, using only ncnn, numpy and pillow.

i2i-export onnx vangogh -o model.onnx
pnnx model.onnx "inputshape=[1,3,256,256]" fp16=0
python examples/stock_ncnn.py model photo.jpg translated.png
"""

import sys

import ncnn
import numpy as np
from PIL import Image, ImageOps

SIZE_MULTIPLE = 16  # pnnx removes the crops that other sizes need


def main(model_stem: str, input_path: str, output_path: str) -> None:
    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    if net.load_param(f"{model_stem}.ncnn.param") or net.load_model(f"{model_stem}.ncnn.bin"):
        sys.exit(f"cannot load {model_stem}.ncnn.param and {model_stem}.ncnn.bin")
    rgb = np.asarray(ImageOps.exif_transpose(Image.open(input_path)).convert("RGB"))
    height, width, _ = rgb.shape
    padding = [(0, -height % SIZE_MULTIPLE), (0, -width % SIZE_MULTIPLE), (0, 0)]
    padded = np.pad(rgb, padding, "edge")
    planes = ncnn.Mat.from_pixels(padded, ncnn.Mat.PixelType.PIXEL_RGB, *padded.shape[1::-1])
    planes.substract_mean_normalize([], [1 / 255] * 3)
    with net.create_extractor() as extractor:
        extractor.input("in0", planes)
        _, output = extractor.extract("out0")
        pixels = np.rint(np.asarray(output).transpose(1, 2, 0) * 255).astype(np.uint8)
    Image.fromarray(pixels[:height, :width]).save(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
