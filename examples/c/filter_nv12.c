/* Translates raw NV12 video in place, from standard input to standard output. Build it as
   translate.c says.

   ffmpeg -i in.mp4 -vf scale=1280:720:out_color_matrix=bt709:out_range=tv -pix_fmt nv12 \
       -f rawvideo - | build/filter_nv12 1280 720 0.8 |
       ffplay -f rawvideo -pixel_format nv12 -video_size 1280x720 - */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(int argc, char **argv) {
    int width = argc == 4 ? atoi(argv[1]) : 0, height = argc == 4 ? atoi(argv[2]) : 0;
    if (width < 1 || height < 1 || width > MODEL_MAX_SIDE || height > MODEL_MAX_SIDE) {
        fputs("usage: filter_nv12 WIDTH HEIGHT STRENGTH\n", stderr);
        return 1;
    }
    size_t luma_bytes = (size_t)width * height;
    size_t frame_bytes = luma_bytes + (size_t)2 * ((width + 1) / 2) * ((height + 1) / 2);
    uint8_t *buffer = malloc(frame_bytes);
    if (!buffer) return MODEL_OUT_OF_MEMORY;
    model_frame frame = {
        .width = width,
        .height = height,
        .pixel_format = MODEL_NV12,
        .planes = {buffer, buffer + luma_bytes},
        .yuv_matrix = MODEL_BT709,
    };
    int status = MODEL_OK;
    while (status == MODEL_OK && fread(buffer, frame_bytes, 1, stdin)) {
        status = model_translate_frame(&frame, &frame, atof(argv[3]));
        if (status == MODEL_OK) fwrite(buffer, frame_bytes, 1, stdout);
    }
    if (status != MODEL_OK) fprintf(stderr, "error: status %d; see model.h\n", status);
    free(buffer);
    return status;
}
