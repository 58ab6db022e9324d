"""Run an exported model without i2i, using only onnxruntime, numpy and pillow.

i2i-export onnx vangogh -o model.onnx
python examples/stock_onnxruntime.py model.onnx photo.jpg translated.png
"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its wheels report usage by default

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def main(model_path: str, input_path: str, output_path: str) -> None:
    session = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"])
    rgb = np.asarray(ImageOps.exif_transpose(Image.open(input_path)).convert("RGB"))
    planes = rgb.transpose(2, 0, 1)[None].astype(np.float32) / 255  # NCHW in [0, 1]
    (output,) = session.run(["translation"], {"picture": planes})
    pixels = np.rint(output[0].transpose(1, 2, 0) * 255).astype(np.uint8)
    Image.fromarray(pixels).save(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
