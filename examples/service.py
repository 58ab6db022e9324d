"""An HTTP service: post an image, and get its translation as a PNG.

pip install fastapi uvicorn
MODEL=cartoon uvicorn service:app --app-dir examples
curl --data-binary @photo.jpg localhost:8000/translate -o translated.png
"""

import io
import os

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from PIL import Image

from i2i import PictureError, Translator

MAX_BYTES, MAX_PIXELS = 30_000_000, 25_000_000

app = FastAPI()
translator = Translator(os.environ.get("MODEL", "cartoon"))


def translate_file(data: bytes) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP"]) as image:
        if image.width * image.height > MAX_PIXELS:
            raise HTTPException(413, f"send at most {MAX_PIXELS:,} pixels")
        translator(image).save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


@app.post("/translate")
async def post_image(request: Request) -> Response:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BYTES:
            raise HTTPException(413, f"send at most {MAX_BYTES:,} bytes")
    try:
        # The call releases the GIL, so the server keeps handling other requests.
        return Response(await run_in_threadpool(translate_file, data), media_type="image/png")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError, PictureError):
        raise HTTPException(400, "send a valid JPEG, PNG or WebP file") from None
