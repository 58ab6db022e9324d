/* Translates a binary PPM image from standard input to standard output.

   i2i-export native vangogh -o native
   cmake -S examples/c -B build -DMODEL_DIR=$PWD/native && cmake --build build
   build/translate < photo.ppm > translated.ppm */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(void) {
    int width, height, max_value;
    if (scanf("P6 %5d %5d %5d", &width, &height, &max_value) != 3 || max_value != 255 ||
        width < 1 || height < 1 || getchar() == EOF) {
        fputs("error: the input is not an 8-bit binary PPM without comments\n", stderr);
        return 1;
    }
    size_t byte_count = (size_t)width * height * 3;
    uint8_t *input = malloc(byte_count), *output = malloc(byte_count);
    int status = input && output ? MODEL_OK : MODEL_OUT_OF_MEMORY;
    if (status == MODEL_OK && fread(input, 1, byte_count, stdin) != byte_count)
        status = MODEL_BAD_ARGUMENT;
    if (status == MODEL_OK) status = model_translate(input, output, width, height);
    if (status == MODEL_OK) {
        printf("P6\n%d %d\n255\n", width, height);
        fwrite(output, 1, byte_count, stdout);
    } else {
        fprintf(stderr, "error: status %d; see model.h\n", status);
    }
    free(input);
    free(output);
    return status;
}
