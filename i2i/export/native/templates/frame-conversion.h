/* Frames, and the kernels of compiler/cpu/codegen/conversions.py. */
typedef struct {
    int64_t width;
    Plane rgb, planes[3], alpha;
    const float *coefficients;
} ConversionArguments;

typedef struct {
    RowKernel *to_rgb, *from_rgb;
    int has_alpha, pixel_bytes[3]; /* 0 for a plane that it lacks */
} PixelLayout;

${conversion_tables}

/* Fills in all but rgb and alpha. Returns 0 if the frame is invalid. */
static int prepare_conversion(
    ConversionArguments *arguments, const ${name}_frame *frame, int is_output) {
    if (!frame || minimum(frame->width, frame->height) < ${NAME}_MIN_SIDE ||
        maximum(frame->width, frame->height) > ${NAME}_MAX_SIDE ||
        (unsigned)frame->pixel_format >= COUNT_ITEMS(pixel_layouts) ||
        (unsigned)frame->yuv_matrix >= COUNT_ITEMS(color_matrices) ||
        (unsigned)frame->full_range > 1)
        return 0;
    *arguments = (ConversionArguments){
        .width = frame->width,
        .coefficients = color_matrices[frame->yuv_matrix][frame->full_range][is_output],
    };
    const int *pixel_bytes = pixel_layouts[frame->pixel_format].pixel_bytes;
    for (int index = 0; index < 3 && pixel_bytes[index]; index++) {
        int64_t row_bytes = (index ? (frame->width + 1) / 2 : frame->width) * pixel_bytes[index];
        int64_t row_stride = frame->row_strides[index] ? frame->row_strides[index] : row_bytes;
        if (!frame->planes[index] || (-row_bytes < row_stride && row_stride < row_bytes)) return 0;
        arguments->planes[index] = (Plane){ADDRESS(frame->planes[index]), row_stride};
    }
    return 1;
}

static int is_contiguous_rgb(const ${name}_frame *frame) {
    ptrdiff_t row_stride = frame->row_strides[0];
    return frame->pixel_format == ${NAME}_RGB && (!row_stride || row_stride == 3 * frame->width);
}
