// Runs the compiled kernels. It blocks its thread, so it is for workers and Node.js.

const PAGE_BYTES = 2 ** 16;
// A shared memory reserves its maximum, and a phone may not have 4 GiB of address space to give.
const MAX_PAGE_COUNTS = [2 ** 16, 2 ** 14, 2 ** 12];
const CACHE_LINE_BYTES = 64;
const STACK_BYTES = 2 ** 16;
const QUEUE_LENGTH = 256;
const LOCK_FUNCTION_NAMES = ["acquire", "release", "yield"];
const ARITHMETIC = {
  "+": (left, right) => left + right,
  "-": (left, right) => left - right,
  "*": (left, right) => left * right,
  "/": (left, right) => Math.trunc(left / right),
  maximum: Math.max,
  minimum: Math.min,
};

const alignAddress = (address) => Math.ceil(address / CACHE_LINE_BYTES) * CACHE_LINE_BYTES;

/** Whether a function validates that applies the SIMD instruction `opcode` to 3 operands. */
function isSupportedInstruction(...opcode) {
  const body = [1, 1, 0x7b, 0x20, 0, 0x20, 0, 0x20, 0, 0xfd, ...opcode, 0x1a, 0x0b]; // one v128 local
  const header = [0, 0x61, 0x73, 0x6d, 1, 0, 0, 0, 1, 4, 1, 0x60, 0, 0, 3, 2, 1, 0];
  return WebAssembly.validate(new Uint8Array([...header, 10, body.length + 2, 1, body.length, ...body]));
}

export function selectModuleName() {
  if (isSupportedInstruction(0x85, 0x02)) return "kernels-relaxed.wasm"; // f32x4.relaxed_madd
  if (isSupportedInstruction(0x52)) return "kernels.wasm"; // v128.bitselect
  throw new Error("this browser lacks WebAssembly SIMD");
}

function createMemory([maximum, ...smallerMaxima] = MAX_PAGE_COUNTS) {
  try {
    return new WebAssembly.Memory({ initial: 0, maximum, shared: true });
  } catch (error) {
    if (smallerMaxima.length) return createMemory(smallerMaxima);
    throw error;
  }
}

/** Returns the exports of a new instance. Its table holds the kernels, then the lock functions. */
function instantiateModule({ module, memory, kernelCount, stackEnd }) {
  const names = [...Array(kernelCount).keys()].map((index) => `kernel_${index}`).concat(LOCK_FUNCTION_NAMES);
  const table = new WebAssembly.Table({ element: "anyfunc", initial: names.length });
  const env = {
    __linear_memory: memory,
    __indirect_function_table: table,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stackEnd),
  };
  const { exports } = new WebAssembly.Instance(module, { env });
  names.forEach((name, index) => table.set(index, exports[name]));
  return exports;
}

/** Runs a pool's tasks, and never returns. `thread` is one of a runner's `poolThreads`. */
export function runPoolThread(thread) {
  instantiateModule(thread).pool_work(thread.poolAddress);
}

/** Copies each segment from the weight file, or computes its Winograd transform. */
function loadWeights(buffer, segments, file) {
  let offset = 0;
  const readFloats = (count) => new Float32Array(file, (offset += 4 * count) - 4 * count, count);
  for (const { address, length, pointCount, tapCount } of segments) {
    const weights = new Float32Array(buffer, address, length);
    if (!pointCount) weights.set(readFloats(length));
    else multiplyMatrices(readFloats(pointCount * tapCount), readFloats((tapCount * length) / pointCount), tapCount, weights);
  }
}

function multiplyMatrices(left, right, innerLength, product) {
  const sums = new Float64Array(right.length / innerLength);
  for (let row = 0; row < left.length / innerLength; row++) {
    sums.fill(0);
    for (let inner = 0; inner < innerLength; inner++) {
      const factor = left[row * innerLength + inner];
      if (factor) addScaled(sums, factor, right.subarray(inner * sums.length));
    }
    product.set(sums, row * sums.length);
  }
}

function addScaled(sums, factor, values) {
  for (let index = 0; index < sums.length; index++) sums[index] += factor * values[index];
}

/**
 * Interprets a plan of i2i/export/plan_programs.py, and returns the scratch bytes that it needs.
 * Without `enqueue`, it stops as soon as it knows them.
 */
function runPlan(program, { constants, instructions, calls }, invocation, enqueue) {
  const registers = [...program.invocationFields.map((name) => invocation[name]), ...constants];
  let scratchBytes;
  for (let index = 0; index < instructions.length; index++) {
    const [opcode, target, leftRegister, rightRegister] = instructions[index];
    const [operation, left, right] = [program.operations[opcode], registers[leftRegister], registers[rightRegister]];
    if (operation === "allocate") {
      scratchBytes = left;
      if (!enqueue) break;
    } else if (operation === "call") {
      if (left < right) enqueue(calls[target].map((register) => registers[register]));
    } else if (operation === "jump") {
      if (left < right) index = target - 1;
    } else registers[target] = ARITHMETIC[operation](left, right);
  }
  return scratchBytes;
}

/**
 * `program` is program.json, and `loadStreamedPlans` resolves to streamed.json.
 * Returns { translate, poolThreads }. The caller does the work of any thread that is not started.
 */
export function createRunner({ module, program, weightFile, threadCount, loadStreamedPlans }) {
  const { kernelCount, callWordCount } = program;
  const memory = createMemory();
  let endAddress = program.weightEndAddress;

  function reserveMemory(byteCount) {
    const missingPageCount = Math.ceil((byteCount - memory.buffer.byteLength) / PAGE_BYTES);
    try {
      if (missingPageCount > 0) memory.grow(missingPageCount);
    } catch {
      throw new RangeError(`it needs ${Math.ceil(byteCount / 2 ** 20)} MiB of memory`);
    }
  }

  function allocate(byteCount) {
    const address = endAddress;
    reserveMemory((endAddress = alignAddress(address + byteCount)));
    return address;
  }

  const poolAddress = allocate(program.poolBytes);
  const queueAddress = allocate(8 * callWordCount * QUEUE_LENGTH);
  const locksAddress = allocate(8 * threadCount);
  const [callerThread, ...poolThreads] = Array.from({ length: threadCount }, (_, index) => {
    const lockAddress = allocate(8);
    new Uint32Array(memory.buffer)[locksAddress / 4 + 2 * index] = lockAddress;
    return { module, memory, kernelCount, poolAddress, stackEnd: allocate(STACK_BYTES) + STACK_BYTES };
  });
  loadWeights(memory.buffer, program.weightSegments, weightFile);
  const exports = instantiateModule(callerThread);
  const lockFunctions = LOCK_FUNCTION_NAMES.map((_, index) => kernelCount + index);
  exports.pool_initialize(poolAddress, BigInt(threadCount), locksAddress, ...lockFunctions);

  const queue = new BigInt64Array(memory.buffer, queueAddress, callWordCount * QUEUE_LENGTH);
  let queuedWordCount = 0;

  function runQueuedCalls() {
    exports.pool_run(poolAddress, queueAddress, queueAddress + 8 * queuedWordCount);
    queuedWordCount = 0;
  }

  function enqueue(call) {
    if (queuedWordCount === queue.length) runQueuedCalls();
    for (const word of call) queue[queuedWordCount++] = BigInt(word);
  }

  let streamedPlans;

  /** Returns the fastest plan within the budget, or else the smallest. */
  async function selectPlan(invocation) {
    const getCost = (plan) => Math.max(runPlan(program, plan, invocation), program.budgetBytes);
    if (getCost(program.wholePlan) === program.budgetBytes) return program.wholePlan;
    streamedPlans ??= await loadStreamedPlans();
    return streamedPlans.reduce((best, plan) => (getCost(plan) < getCost(best) ? plan : best), program.wholePlan);
  }

  /** Replaces the colors of the RGBA bytes `data` with their translation. */
  async function translate({ data, width, height }) {
    const imageBytes = alignAddress(3 * width * height);
    const invocation = {
      image_count: 1,
      width,
      height,
      thread_count: threadCount,
      input_address: endAddress,
      output_address: endAddress + imageBytes,
      scratch_address: endAddress + 2 * imageBytes,
    };
    const plan = await selectPlan(invocation);
    reserveMemory(invocation.scratch_address + runPlan(program, plan, invocation));
    copyColors(data, 4, new Uint8Array(memory.buffer, invocation.input_address, imageBytes), 3, width * height);
    runPlan(program, plan, invocation, enqueue);
    runQueuedCalls();
    copyColors(new Uint8Array(memory.buffer, invocation.output_address, imageBytes), 3, data, 4, width * height);
  }

  return { translate, poolThreads };
}

function copyColors(source, sourceStride, target, targetStride, pixelCount) {
  for (let index = 0; index < pixelCount; index++) {
    const sourceOffset = index * sourceStride;
    const targetOffset = index * targetStride;
    target[targetOffset] = source[sourceOffset];
    target[targetOffset + 1] = source[sourceOffset + 1];
    target[targetOffset + 2] = source[sourceOffset + 2];
  }
}
