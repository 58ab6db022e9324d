/* Translates frames between every pair of formats, in buffers of the exact size, so that Valgrind
   detects an overrun. Prints the precision on success. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static const int pixel_bytes[][3] = {
    [MODEL_RGB] = {3},     [MODEL_BGR] = {3},        [MODEL_RGBA] = {4},
    [MODEL_BGRA] = {4},    [MODEL_GRAY] = {1},       [MODEL_NV12] = {1, 2},
    [MODEL_NV21] = {1, 2}, [MODEL_I420] = {1, 1, 1}, [MODEL_RGB_FLOAT] = {12},
};
enum { FORMAT_COUNT = sizeof pixel_bytes / sizeof *pixel_bytes };

static size_t count_plane_bytes(const model_frame *frame, int index) {
    int shift = index > 0;
    return pixel_bytes[frame->pixel_format][index] * ((frame->width + shift) >> shift) *
           ((frame->height + shift) >> shift);
}

static model_frame allocate_frame(int width, int height, int pixel_format) {
    model_frame frame = {width, height, pixel_format};
    for (int index = 0; index < 3; index++)
        frame.planes[index] = malloc(count_plane_bytes(&frame, index));
    return frame;
}

int main(void) {
    const struct {
        int scale;
        float stroke_size;
    } scalings[] = {{0, 1}, {8, 1}, {0, 0.5f}, {0, 16}, {0, 1}};
    FILE *sink = tmpfile();
    for (int pair = 0; pair < FORMAT_COUNT * FORMAT_COUNT; pair++) {
        int width = MODEL_MIN_SIDE + pair * 7 % 37, height = MODEL_MIN_SIDE + pair % 13;
        model_frame input = allocate_frame(width, height, pair / FORMAT_COUNT);
        model_frame output = allocate_frame(width, height, pair % FORMAT_COUNT);
        for (int index = 0; index < 3; index++)
            memset(input.planes[index], pair, count_plane_bytes(&input, index));
        if (model_set_scale(scalings[pair % 5].scale, scalings[pair % 5].stroke_size) ||
            model_translate_frame(&input, &output, pair % 2 ? 1 : 0.5f))
            return 1;
        for (int index = 0; index < 3; index++) {
            fwrite(output.planes[index], 1, count_plane_bytes(&output, index), sink);
            free(input.planes[index]);
            free(output.planes[index]);
        }
        model_release(); /* the next call's scratch memory then has its exact size too */
    }
    fclose(sink); /* Valgrind reports a write of bytes that were never set */
    puts(model_get_precision());
}
