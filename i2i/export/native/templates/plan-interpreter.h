/* The interpreter of the programs from i2i/export/plan_programs.py. */
typedef struct {
    int64_t ${invocation_fields};
} Invocation;

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, ALLOCATE, CALL, JUMP };
typedef struct {
    int32_t operation, target, left, right;
} Instruction;

typedef struct {
    const int64_t *constants;
    int constant_count;
    const Instruction *instructions;
    int instruction_count;
    const int32_t *calls;
} Plan;

/* Returns the scratch bytes that the plan needs, and enqueues its calls unless is_dry_run. */
static int64_t run_plan(Context *context, const Plan *plan, Invocation invocation, int is_dry_run) {
    enum { FIELD_COUNT = sizeof(Invocation) / 8, WORD_COUNT = sizeof(Call) / 8 };
    int64_t *registers = context->registers, scratch_bytes = 0;
    memcpy(registers, &invocation, sizeof invocation);
    memcpy(registers + FIELD_COUNT, plan->constants, 8 * plan->constant_count);
    for (int index = 0; index < plan->instruction_count;) {
        Instruction instruction = plan->instructions[index++];
        int64_t left = registers[instruction.left], right = registers[instruction.right];
        int32_t target = instruction.target;
        switch (instruction.operation) {
        case ADD: registers[target] = left + right; break;
        case SUBTRACT: registers[target] = left - right; break;
        case MULTIPLY: registers[target] = left * right; break;
        case DIVIDE: registers[target] = left / right; break;
        case MAXIMUM: registers[target] = maximum(left, right); break;
        case MINIMUM: registers[target] = minimum(left, right); break;
        case ALLOCATE:
            scratch_bytes = left;
            if (is_dry_run) return scratch_bytes;
            break;
        case CALL:
            if (left < right) {
                int64_t *call = enqueue_call(context);
                for (int word = 0; word < WORD_COUNT; word++)
                    call[word] = registers[plan->calls[target * WORD_COUNT + word]];
            }
            break;
        case JUMP:
            if (left < right) index = target;
            break;
        }
    }
    return scratch_bytes;
}

/* The kernels of one instruction set and precision. */
typedef struct {
    unsigned required_features;
    const char *precision;
    const Plan *plans; /* the fastest first */
    int plan_count;
} Variant;

/* Returns the fastest plan within limit_bytes, or else the smallest, and sets scratch_bytes. */
static const Plan *select_plan(
    Context *context, const Variant *variant, Invocation invocation, int64_t limit_bytes,
    int64_t *scratch_bytes) {
    const Plan *best = 0;
    for (int index = 0; index < variant->plan_count; index++) {
        int64_t byte_count = run_plan(context, &variant->plans[index], invocation, 1);
        if (!best || byte_count < *scratch_bytes) {
            best = &variant->plans[index];
            *scratch_bytes = byte_count;
        }
        if (byte_count <= limit_bytes) break;
    }
    return best;
}
