#include "${name}.h"

#include "operating-system.h"

#include "caller-context.h"
#include "cpu-features.h"
#include "plan-interpreter.h"
#include "row-kernels.h"

RowKernel ${kernel_symbols};

#include "frame-conversion.h"
#include "working-size.h"

#include "translation-steps.h"

#if defined(_WIN32) && defined(SHARED)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

extern const uint8_t weights[] __asm__("${name}_weights");
__asm__(
#if defined(__APPLE__)
    ".const\n"
#elif defined(_WIN32)
    ".section .rdata,\"dr\"\n"
#else
    ".section .rodata\n"
#endif
    ".balign 64\n${name}_weights:\n.incbin \"weights.bin\"\n.text\n");

${variant_tables}

enum { MAX_DEFAULT_THREADS = 16 };

static int requested_thread_count;
static int64_t memory_limit_bytes;
static Scaling requested_scaling = {${NAME}_DEFAULT_SCALE, 1};
static const Variant *selected_variant;

/* Returns null if the CPU is not supported. */
static const Variant *select_variant(void) {
    const Variant *variant = __atomic_load_n(&selected_variant, __ATOMIC_RELAXED);
    if (variant) return variant;
    unsigned features = detect_cpu_features();
    for (int index = 0; !variant && index < COUNT_ITEMS(variants); index++)
        if (HAS_BITS(features, variants[index].required_features)) variant = &variants[index];
    __atomic_store_n(&selected_variant, variant, __ATOMIC_RELAXED);
    return variant;
}

EXPORT const char *${name}_get_precision(void) {
    const Variant *variant = select_variant();
    return variant ? variant->precision : 0;
}

EXPORT int ${name}_set_threads(int count) {
    if (count < 1 || count > MAX_THREADS) return ${NAME}_BAD_ARGUMENT;
    __atomic_store_n(&requested_thread_count, count, __ATOMIC_RELAXED);
    return ${NAME}_OK;
}

EXPORT void ${name}_set_memory_limit(size_t byte_count) {
    int64_t limit_bytes = byte_count > INT64_MAX ? INT64_MAX : byte_count;
    __atomic_store_n(&memory_limit_bytes, limit_bytes, __ATOMIC_RELAXED);
    destroy_context(exchange_idle_context(0)); /* its scratch memory may exceed the new limit */
}

EXPORT int ${name}_set_scale(int max_short_edge, float stroke_size) {
    if ((max_short_edge && (max_short_edge < ${min_scale} || max_short_edge > ${max_scale})) ||
        !(stroke_size >= ${min_stroke_size} && stroke_size <= ${max_stroke_size}))
        return ${NAME}_BAD_ARGUMENT;
    Scaling scaling = {max_short_edge, stroke_size};
    __atomic_store(&requested_scaling, &scaling, __ATOMIC_RELAXED);
    return ${NAME}_OK;
}

static int translate_with_scaling(
    const ${name}_frame *input, const ${name}_frame *output, float strength, Scaling scaling) {
    Translation translation;
    if (!prepare_translation(&translation, input, output, strength, scaling))
        return ${NAME}_BAD_ARGUMENT;
    const Variant *variant = select_variant();
    if (!variant) return ${NAME}_UNSUPPORTED_CPU;
    if (!__atomic_load_n(&requested_thread_count, __ATOMIC_RELAXED))
        ${name}_set_threads(maximum(minimum(count_cpus(), MAX_DEFAULT_THREADS), 1));

    Context *context = acquire_context(__atomic_load_n(&requested_thread_count, __ATOMIC_RELAXED));
    if (!context) return ${NAME}_OUT_OF_MEMORY;
    int64_t limit_bytes = __atomic_load_n(&memory_limit_bytes, __ATOMIC_RELAXED);
    if (!limit_bytes) limit_bytes = (int64_t)${default_memory_mib} << 20;
    const Plan *plan = allocate_plan(context, variant, &translation, limit_bytes);
    if (!plan) plan = allocate_plan(context, variant, &translation, 0); /* the smallest */
    if (plan) run_translation(context, plan, &translation);
    destroy_context(exchange_idle_context(context));
    return plan ? ${NAME}_OK : ${NAME}_OUT_OF_MEMORY;
}

EXPORT int ${name}_translate_frame(
    const ${name}_frame *input, const ${name}_frame *output, float strength) {
    Scaling scaling;
    __atomic_load(&requested_scaling, &scaling, __ATOMIC_RELAXED);
    return translate_with_scaling(input, output, strength, scaling);
}

EXPORT int ${name}_translate(const uint8_t *rgb, uint8_t *out, int width, int height) {
    ${name}_frame input = {width, height, ${NAME}_RGB, {(void *)rgb}};
    ${name}_frame output = {width, height, ${NAME}_RGB, {out}};
    return translate_with_scaling(&input, &output, 1, (Scaling){0, 1});
}

EXPORT void ${name}_release(void) { destroy_context(exchange_idle_context(0)); }

#ifndef _WIN32
__attribute__((destructor)) static void unload_library(void) {
    destroy_context(exchange_idle_context(0));
}
#endif

#ifdef SHARED
/* The entry points for i2i's own runtime, under a name that does not depend on --name. */
EXPORT const struct {
    int32_t version, min_size;
    int (*translate)(const uint8_t *, uint8_t *, int, int);
    int (*set_threads)(int);
    const char *(*get_precision)(void);
} i2i_library = {
    ${version}, ${NAME}_MIN_SIDE, ${name}_translate, ${name}_set_threads, ${name}_get_precision};
#endif
