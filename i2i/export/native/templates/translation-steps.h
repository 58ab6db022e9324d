/* One call's steps: to RGB, to the working size, the network, and back. */
typedef struct {
    const ${name}_frame *input, *output;
    Size size, working_size;
    int is_scaled, converts_input, converts_output;
    float strength;
    ConversionArguments to_rgb, from_rgb, blend;
    ResamplingArguments resize, add_residual;
    Invocation invocation;
} Translation;

/* Returns 0 if an argument is invalid. */
static int prepare_translation(
    Translation *translation, const ${name}_frame *input, const ${name}_frame *output,
    float strength, Scaling scaling) {
    *translation = (Translation){input, output, .strength = strength};
    if (!prepare_conversion(&translation->to_rgb, input, 0) ||
        !prepare_conversion(&translation->from_rgb, output, 1) || input->width != output->width ||
        input->height != output->height || !(strength >= 0 && strength <= 1))
        return 0;
    if (pixel_layouts[input->pixel_format].has_alpha)
        translation->from_rgb.alpha = translation->to_rgb.planes[0];
    Size size = translation->size = (Size){input->width, input->height};
    Size working_size = translation->working_size = get_working_size(size, scaling);
    translation->is_scaled = working_size.width != size.width || working_size.height != size.height;
    translation->converts_input = !is_contiguous_rgb(input);
    translation->converts_output =
        !is_contiguous_rgb(output) || output->planes[0] == input->planes[0];
    return 1;
}

/* Lays out the intermediate images from address on, and the network's scratch memory after them. */
static void assign_buffers(Translation *translation, int thread_count, int64_t address) {
    Size size = translation->size, working_size = translation->working_size;
    Plane original = translation->to_rgb.planes[0], result = translation->from_rgb.planes[0];
    if (translation->converts_input)
        original = allocate_plane(&address, 3 * size.width, size.height);
    if (translation->converts_output)
        result = allocate_plane(&address, 3 * size.width, size.height);
    translation->to_rgb.rgb = original;
    translation->from_rgb.rgb = result;
    translation->blend = (ConversionArguments){
        size.width, result, {original}, .coefficients = &translation->strength};

    Plane resized = original, translated = result;
    if (translation->is_scaled) {
        ResamplingArguments *resize = &translation->resize, *add = &translation->add_residual;
        resized = allocate_plane(&address, 3 * working_size.width, working_size.height);
        translated = allocate_plane(&address, 3 * working_size.width, working_size.height);
        *resize = allocate_resampling(&address, size, working_size, thread_count);
        *add = allocate_resampling(&address, working_size, size, thread_count);
        resize->source = add->original = original;
        resize->result = add->resized = resized;
        add->source = translated;
        add->result = result;
    }
    translation->invocation = (Invocation){
        .image_count = 1,
        .height = working_size.height,
        .width = working_size.width,
        .thread_count = thread_count,
        .input_address = resized.address,
        .output_address = translated.address,
        .scratch_address = address,
    };
}

/* Returns the plan for limit_bytes, or null if its scratch memory cannot be allocated. */
static const Plan *allocate_plan(
    Context *context, const Variant *variant, Translation *translation, int64_t limit_bytes) {
    int64_t plan_bytes = 0;
    assign_buffers(translation, context->thread_count, 0);
    Invocation invocation = translation->invocation;
    const Plan *plan = select_plan(context, variant, invocation, limit_bytes, &plan_bytes);
    if (!reserve_scratch(context, invocation.scratch_address + plan_bytes)) return 0;
    assign_buffers(translation, context->thread_count, context->scratch_address);
    return plan;
}

static void run_translation(Context *context, const Plan *plan, const Translation *translation) {
    Size size = translation->size, working_size = translation->working_size;
    RowKernel *to_rgb = pixel_layouts[translation->input->pixel_format].to_rgb;
    RowKernel *from_rgb = pixel_layouts[translation->output->pixel_format].from_rgb;
    if (translation->converts_input) enqueue_rows(context, to_rgb, &translation->to_rgb, size);
    if (translation->is_scaled)
        enqueue_resampling(context, ${resize_kernel}, &translation->resize, size, working_size);
    run_plan(context, plan, translation->invocation, 0);
    if (translation->is_scaled)
        enqueue_resampling(
            context, ${add_residual_kernel}, &translation->add_residual, working_size, size);
    if (translation->strength < 1)
        enqueue_rows(context, ${blend_kernel}, &translation->blend, size);
    if (translation->converts_output) enqueue_rows(context, from_rgb, &translation->from_rgb, size);
    run_queued_calls(context);
}
