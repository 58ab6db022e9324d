/* Translates images with one model, whose weights are inside the library.
   Written by i2i-export native. */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_MIN_SIDE ${min_size}
#define ${NAME}_MAX_SIDE ${max_size}
#define ${NAME}_DEFAULT_SCALE ${default_scale} /* see ${name}_set_scale */

enum {
    ${NAME}_OK = 0,
    ${NAME}_BAD_ARGUMENT = 1, /* a null pointer, or a value out of range */
    ${NAME}_OUT_OF_MEMORY = 2,
    ${NAME}_UNSUPPORTED_CPU = 3 /* an x86-64 CPU without AVX2 */
};

/* Pixel formats. Channels are named in memory order, and are bytes unless stated.
   A chroma plane has (height + 1) / 2 rows of (width + 1) / 2 samples. */
enum {
    ${NAME}_RGB = 0,
    ${NAME}_BGR = 1,
    ${NAME}_RGBA = 2,
    ${NAME}_BGRA = 3,
    ${NAME}_GRAY = 4,
    ${NAME}_NV12 = 5,     /* planes Y and UV */
    ${NAME}_NV21 = 6,     /* planes Y and VU */
    ${NAME}_I420 = 7,     /* planes Y, U and V */
    ${NAME}_RGB_FLOAT = 8 /* from 0 to 1; clipped, and rounded to 8 bits */
};

enum { ${NAME}_BT601 = 0, ${NAME}_BT709 = 1 };

/* Every field after planes may be zero: no row padding, BT.601 and limited range. */
typedef struct {
    int width, height;
    int pixel_format;
    void *planes[3];          /* the top row of each */
    ptrdiff_t row_strides[3]; /* in bytes; negative for a bottom-up image */
    int yuv_matrix;
    int full_range; /* 0 for luma from 16 to 235, or 1 for 0 to 255 */
} ${name}_frame;

/* Both buffers hold height rows of width x 3 bytes, without padding, and must not overlap.
   The model runs at this size. Any number of threads may call this at once. */
int ${name}_translate(const uint8_t *rgb, uint8_t *out, int width, int height);

/* The frames have the same size and any two formats. They are the same frame or do not overlap.
   Alpha is copied from input, or else is 255. strength runs from 0, the input, to 1.
   Any number of threads may call this at once. */
int ${name}_translate_frame(
    const ${name}_frame *input, const ${name}_frame *output, float strength);

/* Sets the working size of later calls of ${name}_translate_frame. The model runs on the frame
   reduced to max_short_edge (${min_scale} or more, or 0 for no limit), then divided by
   stroke_size (${min_stroke_size} to ${max_stroke_size}).
   Its change is applied to the original. The defaults are ${NAME}_DEFAULT_SCALE and 1. */
int ${name}_set_scale(int max_short_edge, float stroke_size);

/* Sets the thread count of later calls: 1 to ${max_threads}. By default, one per CPU, up to 16. */
int ${name}_set_threads(int count);

/* Sets the memory for feature maps above which later calls stream them. The result is the same.
   0 restores the default, ${default_memory_mib} MiB. */
void ${name}_set_memory_limit(size_t byte_count);

/* Returns the arithmetic on this CPU: "fp32", "fp16", "bf16" or "int8"; null if unsupported. */
const char *${name}_get_precision(void);

/* Frees the memory and stops the threads that are cached between calls. Unloading the library does
   so too, except on Windows, where a DLL that has started threads stays loaded. */
void ${name}_release(void);

#ifdef __cplusplus
}
#endif

#endif
