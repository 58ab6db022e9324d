/* Running the kernels of compiler/cpu/row_kernels.py on the thread pool. */
typedef struct {
    int64_t address, row_stride;
} Plane;

typedef struct {
    int64_t width, height;
} Size;

typedef void RowKernel(const void *arguments, int64_t first_row, int64_t end_row, int64_t thread);

/* The scheduler reads only the first two words of a call. */
enum { FUNCTION_WORD, TASK_COUNT_WORD, KERNEL_WORD, ARGUMENTS_WORD, HEIGHT_WORD };

/* A task starts at an even row, because two rows share their chroma. */
static void run_row_task(const Call call, int64_t task, int64_t thread, int64_t is_continuation) {
    int64_t task_count = call[TASK_COUNT_WORD], pair_count = (call[HEIGHT_WORD] + 1) / 2;
    int64_t first_row = pair_count * task / task_count * 2;
    int64_t end_row = minimum(pair_count * (task + 1) / task_count * 2, call[HEIGHT_WORD]);
    RowKernel *kernel = (RowKernel *)call[KERNEL_WORD];
    kernel((const void *)call[ARGUMENTS_WORD], first_row, end_row, thread);
}

/* arguments must stay valid until the queue has run. */
static void enqueue_rows(Context *context, RowKernel *kernel, const void *arguments, Size size) {
    enum { MIN_TASK_PIXELS = 1 << 14, MAX_TASKS_PER_THREAD = ${max_tasks} / MAX_THREADS };
    int64_t task_count = maximum(size.width * size.height / MIN_TASK_PIXELS, 1);
    int64_t *call = enqueue_call(context);
    call[FUNCTION_WORD] = ADDRESS(run_row_task);
    call[TASK_COUNT_WORD] = minimum(task_count, context->thread_count * MAX_TASKS_PER_THREAD);
    call[KERNEL_WORD] = ADDRESS(kernel);
    call[ARGUMENTS_WORD] = ADDRESS(arguments);
    call[HEIGHT_WORD] = size.height;
}

/* Returns a buffer at *next_address, and advances that past it. */
static Plane allocate_plane(int64_t *next_address, int64_t row_bytes, int64_t row_count) {
    Plane plane = {*next_address, row_bytes};
    *next_address += round_up(row_bytes * row_count, PAGE_BYTES);
    return plane;
}
