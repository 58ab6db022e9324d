"""What a kernel sees of its task: the call's arguments, its share of the work, and a workspace."""

from i2i.compiler.cpu.codegen.ir import I64, POINTER, Operand, Value, load
from i2i.compiler.cpu.signature import CALL_WORD_COUNT, Call, unflatten_record
from i2i.compiler.cpu.targets import CACHE_LINE_BYTES, Target
from i2i.compiler.symbolic import round_up

KERNEL_PARAMETERS = (POINTER, I64, I64, I64)


def load_call(address: Value) -> Call:
    words = (load(address + 8 * index, I64) for index in range(CALL_WORD_COUNT))
    call: Call = unflatten_record(Call(), words)
    return call


def split_range(count: Operand, part_index: Value, part_count: Value) -> tuple[Value, Value]:
    """Return the start and the end of one of `part_count` nearly equal parts of range(count)."""
    return count * part_index // part_count, count * (part_index + 1) // part_count


def pad_stride(byte_count: int) -> int:
    """Lengthen a stride whose multiples would map to only a few cache sets."""
    return byte_count + (CACHE_LINE_BYTES if byte_count % (4 * CACHE_LINE_BYTES) == 0 else 0)


class Task:
    def __init__(
        self, target: Target, call: Value, index: Value, thread: Value, is_continuation: Value
    ) -> None:
        self.target, self.call, self.index, self.thread = target, load_call(call), index, thread
        # Whether this thread has just run task `index - 1`, whose workspace is then intact.
        self.is_continuation = is_continuation > 0
        self.workspace_bytes = 0
        self._workspace = self.call.workspace.convert(POINTER) + thread * self.call.workspace_stride

    def allocate(self, byte_count: int) -> Value:
        """Reserve thread-private memory. Stack frames over 4 KB would need a probe on Windows."""
        address: Value = self._workspace + self.workspace_bytes
        self.workspace_bytes += round_up(byte_count, CACHE_LINE_BYTES)
        return address

    def get_range(self, count: Operand) -> tuple[Value, Value]:
        return split_range(count, self.index, self.call.task_count)

    def get_weights(self, name: str) -> Value:
        address: Value = getattr(self.call.weights, name).convert(POINTER)
        return address
