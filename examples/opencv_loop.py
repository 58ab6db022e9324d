"""Translate a camera stream or a video file in a window. Q quits.

python examples/opencv_loop.py [CAMERA_INDEX | VIDEO] [MODEL]
"""

import sys

import cv2

from i2i import Translator


def main(source: str = "0", model: str = "cartoon") -> None:
    capture = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not capture.isOpened():
        sys.exit(f"cannot open {source}; give a camera's index or a video file")
    with Translator(model) as translator:
        stream = translator.stream(bgr=True)
        while (frame := capture.read()[1]) is not None:
            cv2.imshow("i2i", stream(frame))
            if cv2.waitKey(1) == ord("q"):
                break
    capture.release()


if __name__ == "__main__":
    main(*sys.argv[1:])
