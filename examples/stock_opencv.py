"""Run an exported model without i2i, using only OpenCV's dnn module.

i2i-export onnx vangogh -o model.onnx
python examples/stock_opencv.py model.onnx photo.jpg translated.png
"""

import sys

import cv2
import numpy as np


def main(model_path: str, input_path: str, output_path: str) -> None:
    net = cv2.dnn.readNetFromONNX(model_path)
    net.setInput(cv2.dnn.blobFromImage(cv2.imread(input_path), 1 / 255, swapRB=True))
    rgb = np.rint(net.forward()[0].transpose(1, 2, 0) * 255).astype(np.uint8)
    cv2.imwrite(output_path, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))


if __name__ == "__main__":
    main(*sys.argv[1:])
