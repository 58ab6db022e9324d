/* Calls the library from four threads at once, with varying sizes. Prints "ok" on success. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "paint.h"

enum { SIZE_COUNT = 4, THREAD_COUNT = 4, CALL_COUNT = 8 };
static const int widths[SIZE_COUNT] = {1, 33, 18, 61}, heights[SIZE_COUNT] = {1, 20, 47, 9};
static uint8_t pixels[3000], expected[SIZE_COUNT][3000];

static void *check_translations(void *thread_index) {
    for (size_t call_index = 0; call_index < CALL_COUNT; call_index++) {
        size_t index = ((size_t)thread_index + call_index) % SIZE_COUNT;
        /* Buffers of the exact size let Valgrind detect an overrun. */
        size_t byte_count = 3 * widths[index] * heights[index];
        uint8_t *input = memcpy(malloc(byte_count), pixels, byte_count);
        uint8_t *actual = malloc(byte_count);
        if (paint_translate(input, actual, widths[index], heights[index]) != PAINT_OK ||
            memcmp(actual, expected[index], byte_count))
            exit(1);
        free(input);
        free(actual);
    }
    return 0;
}

int main(void) {
    for (size_t index = 0; index < sizeof pixels; index++) pixels[index] = rand();
    if (paint_translate(0, *expected, 1, 1) != PAINT_BAD_ARGUMENT ||
        paint_translate(pixels, *expected, 0, 1) != PAINT_BAD_ARGUMENT ||
        paint_translate(pixels, *expected, 1, PAINT_MAX_SIDE + 1) != PAINT_BAD_ARGUMENT ||
        paint_set_threads(0) != PAINT_BAD_ARGUMENT || paint_set_threads(2) != PAINT_OK)
        return 2;
    for (int index = 0; index < SIZE_COUNT; index++)
        paint_translate(pixels, expected[index], widths[index], heights[index]);
    paint_release();
    pthread_t threads[THREAD_COUNT];
    for (size_t index = 0; index < THREAD_COUNT; index++)
        pthread_create(&threads[index], 0, check_translations, (void *)index);
    for (size_t index = 0; index < THREAD_COUNT; index++) pthread_join(threads[index], 0);
    puts("ok");
}
