/* The threads, call queue and scratch memory that serve one caller at a time. */
#define ADDRESS(pointer) (int64_t)(uintptr_t)(pointer)
#define COUNT_ITEMS(array) (int)(sizeof(array) / sizeof *(array))

static int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }
static int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }

enum { MAX_THREADS = ${max_threads}, QUEUE_LENGTH = 64, PAGE_BYTES = 4096 };

typedef int64_t Call[${call_word_count}];

/* The compiled scheduler. */
void ${scheduler}pool_initialize(
    void *pool, int64_t thread_count, Semaphore **locks,
    void (*acquire)(Semaphore *, int), void (*release)(Semaphore *), void (*yield)(void));
void ${scheduler}pool_work(void *pool);
void ${scheduler}pool_run(void *pool, Call *calls, Call *end);
void ${scheduler}pool_stop(void *pool);

typedef struct {
    int64_t pool[${pool_bytes} / 8];
    int process_id, thread_count, semaphore_count, worker_count, call_count;
    Semaphore semaphores[MAX_THREADS], *locks[MAX_THREADS];
    Thread workers[MAX_THREADS];
    Call calls[QUEUE_LENGTH];
    int64_t registers[${max_register_count}];
    void *memory;
    int64_t scratch_address, scratch_bytes;
} Context;

/* One context is cached between calls, because page faults on new memory are expensive. */
static Context *idle_context;

static void *run_worker(void *context) {
    ${scheduler}pool_work(((Context *)context)->pool);
    return 0;
}

static void destroy_context(Context *context) {
    if (!context) return;
    if (context->process_id == get_process_id()) { /* a forked child has no workers */
        ${scheduler}pool_stop(context->pool);
        while (context->worker_count) join_thread(context->workers[--context->worker_count]);
        while (context->semaphore_count)
            destroy_semaphore(context->locks[--context->semaphore_count]);
    }
    free(context->memory);
    free(context);
}

static Context *create_context(int thread_count) {
    Context *context = calloc(1, sizeof(Context));
    if (!context) return 0;
    context->process_id = get_process_id();
    context->thread_count = thread_count;
    ${scheduler}pool_initialize(
        context->pool, thread_count, context->locks, acquire_semaphore, release_semaphore,
        yield_thread);
    for (int index = 0; index < thread_count; index++, context->semaphore_count++) {
        if (!create_semaphore(context->locks[index] = &context->semaphores[index])) {
            destroy_context(context);
            return 0;
        }
    }
    /* If a worker cannot start, the other threads steal its tasks. */
    while (context->worker_count < thread_count - 1 &&
           start_thread(&context->workers[context->worker_count], run_worker, context))
        context->worker_count++;
    return context;
}

static Context *exchange_idle_context(Context *context) {
    return __atomic_exchange_n(&idle_context, context, __ATOMIC_ACQ_REL);
}

static Context *acquire_context(int thread_count) {
    Context *context = exchange_idle_context(0);
    if (context && context->thread_count == thread_count && context->process_id == get_process_id())
        return context;
    destroy_context(context);
    return create_context(thread_count);
}

static int reserve_scratch(Context *context, int64_t byte_count) {
    if (byte_count <= context->scratch_bytes) return 1;
    free(context->memory);
    context->memory = malloc(byte_count + PAGE_BYTES);
    context->scratch_bytes = context->memory ? byte_count : 0;
    context->scratch_address = (ADDRESS(context->memory) + PAGE_BYTES - 1) & -PAGE_BYTES;
#ifdef __linux__
    madvise((void *)context->scratch_address, context->scratch_bytes, 14 /* MADV_HUGEPAGE */);
#endif
    return context->memory != 0;
}

static void run_queued_calls(Context *context) {
    ${scheduler}pool_run(context->pool, context->calls, context->calls + context->call_count);
    context->call_count = 0;
}

/* Returns the call's words, for the caller to fill in. */
static int64_t *enqueue_call(Context *context) {
    if (context->call_count == QUEUE_LENGTH) run_queued_calls(context);
    return context->calls[context->call_count++];
}
