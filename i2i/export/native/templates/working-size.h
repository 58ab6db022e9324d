/* The working size of runtime/scaling.py, and the filters of codegen/working_size.py. */
enum { FILTER_RADIUS = 2, TAP_GROUP_SIZE = ${tap_group_size} };

typedef struct {
    int64_t source_width, result_width;
    Plane source, result, resized, original, vertical_filter, horizontal_filter, workspace;
} ResamplingArguments;

typedef struct {
    int32_t first_index, tap_count;
    float weights[];
} FilterEntry;

/* It is loaded and stored as one atomic word. */
typedef struct {
    _Alignas(8) int32_t max_short_edge; /* 0 for no limit */
    float stroke_size;
} Scaling;

static Size get_working_size(Size size, Scaling scaling) {
    int64_t short_edge = minimum(size.width, size.height);
    double factor = scaling.stroke_size;
    if (scaling.max_short_edge && short_edge > scaling.max_short_edge)
        factor *= (double)short_edge / scaling.max_short_edge;
    return (Size){maximum(size.width / factor + 0.5, ${NAME}_MIN_SIDE),
                  maximum(size.height / factor + 0.5, ${NAME}_MIN_SIDE)};
}

/* Keys's kernel with a = -0.5. */
static double evaluate_cubic(double distance) {
    double x = distance < 0 ? -distance : distance;
    if (x >= FILTER_RADIUS) return 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
}

static Plane allocate_filter(int64_t *next_address, int64_t source_length, int64_t result_length) {
    int64_t max_tap_count = 2 * FILTER_RADIUS * (source_length / result_length + 1);
    int64_t weight_bytes = sizeof(float) * round_up(max_tap_count, TAP_GROUP_SIZE);
    return allocate_plane(next_address, sizeof(FilterEntry) + weight_bytes, result_length);
}

static void compute_filter(Plane filter, int64_t source_length, int64_t result_length) {
    double step = (double)source_length / result_length, stretch = step > 1 ? step : 1;
    for (int64_t index = 0; index < result_length; index++) {
        FilterEntry *entry = (FilterEntry *)(filter.address + index * filter.row_stride);
        double center = (index + 0.5) * step, radius = FILTER_RADIUS * stretch, total = 0;
        int64_t first_index = maximum(center - radius + 0.5, 0);
        /* Rounding can add a tap, whose weight is zero. */
        int64_t capacity = (filter.row_stride - sizeof *entry) / sizeof(float);
        int64_t end_index = minimum(center + radius + 0.5, source_length);
        int64_t tap_count = minimum(end_index - first_index, capacity);
        for (int64_t tap = 0; tap < tap_count; tap++) {
            entry->weights[tap] = evaluate_cubic((first_index + tap + 0.5 - center) / stretch);
            total += entry->weights[tap];
        }
        for (int64_t tap = 0; tap < round_up(tap_count, TAP_GROUP_SIZE); tap++)
            entry->weights[tap] = tap < tap_count ? entry->weights[tap] / total : 0;
        entry->first_index = first_index;
        entry->tap_count = tap_count;
    }
}

/* Fills in the widths, the filters' buffers and the workspace. */
static ResamplingArguments allocate_resampling(
    int64_t *next_address, Size source, Size result, int thread_count) {
    ResamplingArguments arguments = {source.width, result.width};
    int64_t workspace_bytes = round_up(${resampling_workspace_bytes}, PAGE_BYTES);
    arguments.vertical_filter = allocate_filter(next_address, source.height, result.height);
    arguments.horizontal_filter = allocate_filter(next_address, source.width, result.width);
    arguments.workspace = allocate_plane(next_address, workspace_bytes, thread_count);
    return arguments;
}

static void enqueue_resampling(
    Context *context, RowKernel *kernel, const ResamplingArguments *arguments, Size source,
    Size result) {
    compute_filter(arguments->vertical_filter, source.height, result.height);
    compute_filter(arguments->horizontal_filter, source.width, result.width);
    enqueue_rows(context, kernel, arguments, result);
}
