"""A tracing DSL for LLVM IR: running Python code inside `define_function` emits a function.

`Value` overloads arithmetic, and broadcasts scalars and Python numbers. `for index in loop(...)`
and `with when(...)` emit control flow, whereas Python's own loops and conditions run at trace time.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

type Operand = Any  # a Value or a Python number

_BITS = {"half": 16, "float": 32, "double": 64, "bfloat": 16, "ptr": 64}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def __mul__(self, lanes: int) -> "Type":  # type: ignore[override]
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def element_bits(self) -> int:
        return _BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """The type's name in an overloaded intrinsic."""
        vector = f"v{self.lanes}" if self.lanes > 1 else ""
        return f"{vector}{'f' if self.is_float else 'i'}{self.element_bits}"


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, F32, F64, BF16, POINTER, VOID = map(Type, ("half", "float", "double", "bfloat", "ptr", "void"))


class Module:
    def __init__(self, is_wasm: bool = False) -> None:
        self.is_wasm = is_wasm
        self.functions: list[str] = []
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join([*self.functions, *self.declarations.values()])


class _Function:
    def __init__(self, module: Module) -> None:
        self.module, self.counter = module, itertools.count()
        self.allocations: list[str] = []
        self.lines: list[str] = []


_current_function: ContextVar[_Function] = ContextVar("function")


def _is_wasm() -> bool:
    return _current_function.get().module.is_wasm


@contextmanager
def define_function(module: Module, name: str, *types: Type) -> Iterator[list["Value"]]:
    """Add a void function to `module`, and yield its parameters."""
    parameters = [Value(type_, f"%p{index}") for index, type_ in enumerate(types)]
    function = _Function(module)
    with_function = _current_function.set(function)
    try:
        yield parameters
    finally:
        _current_function.reset(with_function)
    # "no-builtins" keeps loops from becoming calls to memset, which nothing would resolve.
    attributes = 'nounwind "no-builtins" "min-legal-vector-width"="512"'
    attributes += f' "wasm-export-name"="{name}"' if module.is_wasm else ""
    header = f"define void @{name}({', '.join(map(str, parameters))}) {attributes} {{"
    module.functions += [header, *function.allocations, *function.lines, "ret void }"]


def emit(type_: Type, instruction: str) -> "Value":
    function = _current_function.get()
    name = f"%v{next(function.counter)}"
    function.lines.append(instruction if type_ == VOID else f"{name} = {instruction}")
    return Value(type_, name)


class Value:
    """An SSA value. A pointer plus an integer advances by bytes. // and % are unsigned."""

    def __init__(self, type_: Type, name: str) -> None:
        self.type, self.name = type_, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is unknown at trace time; use when() or select()")

    def __add__(self, other: Operand) -> "Value":
        if isinstance(other, int) and other == 0:
            return self
        if self.type == POINTER:
            # WebAssembly folds an offset into a load or store only if the sum cannot wrap.
            flags = "nuw " if isinstance(other, int) and other > 0 and _is_wasm() else ""
            return emit(POINTER, f"getelementptr {flags}i8, {self}, {to_value(other, I64)}")
        return _emit_binary("add", "fadd contract", self, other)

    def __mul__(self, other: Operand) -> "Value":
        if isinstance(other, int | float) and other == 1:
            return self
        return _emit_binary("mul", "fmul contract", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return _emit_binary("sub", "fsub contract", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return _emit_binary("sub", "fsub contract", other, self)

    def __truediv__(self, other: Operand) -> "Value":
        return _emit_binary("", "fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return _emit_binary("", "fdiv", other, self)

    def __floordiv__(self, other: Operand) -> "Value":
        return _emit_binary("udiv", "", self, other)

    def __rfloordiv__(self, other: Operand) -> "Value":
        return _emit_binary("udiv", "", other, self)

    def __mod__(self, other: Operand) -> "Value":
        return _emit_binary("urem", "", self, other)

    def __and__(self, other: Operand) -> "Value":
        return _emit_binary("and", "", self, other)

    def __or__(self, other: Operand) -> "Value":
        return _emit_binary("or", "", self, other)

    def __lshift__(self, other: Operand) -> "Value":
        return _emit_binary("shl", "", self, other)

    def __rshift__(self, other: Operand) -> "Value":
        return _emit_binary("lshr", "", self, other)

    def __invert__(self) -> "Value":
        return _emit_binary("xor", "", self, -1)

    def __lt__(self, other: Operand) -> "Value":
        return _emit_binary("icmp slt", "fcmp olt", self, other, BOOL)

    def __le__(self, other: Operand) -> "Value":
        return _emit_binary("icmp sle", "fcmp ole", self, other, BOOL)

    def __gt__(self, other: Operand) -> "Value":
        return _emit_binary("icmp sgt", "fcmp ogt", self, other, BOOL)

    def __ge__(self, other: Operand) -> "Value":
        return _emit_binary("icmp sge", "fcmp oge", self, other, BOOL)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Operand) -> "Value":
        return _emit_binary("icmp eq", "fcmp oeq", self, other, BOOL)

    def convert(self, element: Type, *, signed: bool = True) -> "Value":
        """Convert each lane. `signed` describes this value, if it is an integer."""
        source, result = self.type, element * self.type.lanes
        if source == result:
            return self
        widens = result.element_bits > source.element_bits
        if result == POINTER:
            operation = "inttoptr"
        elif source.is_float:
            operation = ("fpext" if widens else "fptrunc") if result.is_float else "fptosi"
        elif result.is_float:
            operation = "sitofp" if signed else "uitofp"
        else:
            operation = ("sext" if signed else "zext") if widens else "trunc"
        return emit(result, f"{operation} {self} to {result}")

    def reinterpret(self, element: Type) -> "Value":
        result = element * (self.type.lanes * self.type.element_bits // element.element_bits)
        return self if result == self.type else emit(result, f"bitcast {self} to {result}")

    def shuffle(self, indices: Iterable[int], other: "Value | None" = None) -> "Value":
        """Select lanes from this vector followed by `other`, which defaults to zeros."""
        lanes = [f"i32 {index}" for index in indices]
        if len(lanes) == 1:
            return emit(self.type * 1, f"extractelement {self}, {lanes[0]}")
        second = to_value(0 if other is None else other, self.type)
        mask = f"<{len(lanes)} x i32> <{', '.join(lanes)}>"
        return emit(self.type * len(lanes), f"shufflevector {self}, {second}, {mask}")


def to_value(operand: Operand, type_: Type) -> Value:
    """Return `operand` as a constant of `type_`, or broadcast it to the lanes of `type_`."""
    if isinstance(operand, Value):
        if operand.type.lanes == type_.lanes:
            return operand
        vector_type = operand.type * type_.lanes
        vector = emit(vector_type, f"insertelement {vector_type} poison, {operand}, i32 0")
        return vector.shuffle([0] * type_.lanes)
    if type_.is_float:
        code = {"half": "e", "float": "f", "double": "d"}[type_.element]
        (rounded,) = struct.unpack(code, struct.pack(code, operand))
        literal = "0x" + struct.pack(">d", rounded).hex()
    else:
        literal = str(int(operand))
    return Value(type_, literal if type_.lanes == 1 else f"splat ({type_.element} {literal})")


def _unify(*operands: Operand) -> list[Value]:
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    type_ = max(types, key=lambda type_: type_.lanes, default=I64)
    return [to_value(operand, type_) for operand in operands]


def _emit_binary(
    for_integers: str, for_floats: str, left: Operand, right: Operand, element: Type | None = None
) -> Value:
    if not isinstance(left, Value) or (isinstance(right, Value) and right.type != left.type):
        left, right = _unify(left, right)
    right = to_value(right, left.type)
    opcode = for_floats if left.type.is_float else for_integers
    result = element * left.type.lanes if element else left.type
    return emit(result, f"{opcode} {left}, {right.name}")


def concatenate(vectors: Sequence[Value]) -> Value:
    """The number of `vectors` is a power of two."""
    if (half := len(vectors) // 2) == 0:
        return vectors[0]
    low, high = concatenate(vectors[:half]), concatenate(vectors[half:])
    return low.shuffle(range(2 * low.type.lanes), high)


def call(function: str | Value, result: Type, *arguments: Value, flags: str = "") -> Value:
    """Call a function pointer, or an intrinsic by its name."""
    if isinstance(function, str):
        types = ", ".join(str(argument.type) for argument in arguments)
        declarations = _current_function.get().module.declarations
        declarations[function] = f"declare {result} @{function}({types})"
        function = Value(POINTER, f"@{function}")
    return emit(result, f"call {flags} {result} {function.name}({', '.join(map(str, arguments))})")


def _call_overloaded(for_integers: str, for_floats: str, *operands: Operand) -> Value:
    values = _unify(*operands)
    type_ = values[0].type
    if type_.is_float and _is_wasm():
        # These would become library calls. A comparison and a select become pmin or pmax.
        if for_floats == "minnum":
            return select(values[1] < values[0], values[1], values[0])
        if for_floats == "maxnum":
            return select(values[0] < values[1], values[1], values[0])
        if for_floats == "fma":
            return values[0] * values[1] + values[2]  # contracted if the target has relaxed SIMD
    name, flags = (for_floats, "nnan nsz") if type_.is_float else (for_integers, "")
    return call(f"llvm.{name}.{type_.suffix}", type_, *values, flags=flags)


def minimum(left: Operand, right: Operand) -> Value:
    return _call_overloaded("smin", "minnum", left, right)


def maximum(left: Operand, right: Operand) -> Value:
    return _call_overloaded("smax", "maxnum", left, right)


def clamp(value: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Value:
    return _call_overloaded("", "fma", left, right, addend)


def square_root(value: Value) -> Value:
    return _call_overloaded("", "sqrt", value)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    if_true, if_false = _unify(if_true, if_false)
    return emit(if_true.type, f"select {condition}, {if_true}, {if_false}")


def load(address: Value, type_: Type) -> Value:
    return emit(type_, f"load {type_}, {address}, align 1")


def store(address: Value, value: Value) -> None:
    emit(VOID, f"store {value}, {address}, align 1")


def prefetch(address: Value, cache_level: int = 2) -> None:
    """Never faults, so `address` may be out of bounds."""
    if _is_wasm():
        return
    options = (to_value(number, I32) for number in (0, 4 - cache_level, 1))
    call("llvm.prefetch.p0", VOID, address, *options)


def pin_value(value: Value) -> Value:
    """For WebAssembly, stop LLVM from moving or rewriting the computation of `value`.

    It orders instructions for a stack machine, which makes the browser's compiler spill registers.
    It also rewrites a loop's addresses so that their offsets no longer fold into the loads.
    """
    if not _is_wasm():
        return value
    return emit(value.type, f'call {value.type} asm sideeffect "", "=r,0"({value})')


def atomic_load(address: Value) -> Value:
    return emit(I64, f"load atomic i64, {address} seq_cst, align 8")


def atomic_update(operation: str, address: Value, operand: Operand) -> Value:
    """Apply LLVM's `atomicrmw` `operation` to an i64, and return the previous value."""
    return emit(I64, f"atomicrmw {operation} {address}, {to_value(operand, I64)} seq_cst")


class Variable:
    """A mutable value, which LLVM promotes to a register."""

    def __init__(self, initial: Operand, type_: Type = I64) -> None:
        function = _current_function.get()
        self._type = initial.type if isinstance(initial, Value) else type_
        self.address = Value(POINTER, f"%v{next(function.counter)}")
        function.allocations.append(f"{self.address.name} = alloca {self._type}")
        self.value = initial

    @property
    def value(self) -> Value:
        return load(self.address, self._type)

    @value.setter
    def value(self, operand: Operand) -> None:
        store(self.address, to_value(operand, self._type))


def _create_labels(count: int) -> list[str]:
    return [f"b{next(_current_function.get().counter)}" for _ in range(count)]


@contextmanager
def when(condition: Value) -> Iterator[None]:
    body, end = _create_labels(2)
    emit(VOID, f"br {condition}, label %{body}, label %{end}\n{body}:")
    yield
    emit(VOID, f"br label %{end}\n{end}:")


class Loop:
    """`with Loop() as block:` repeats until the condition of a `block.exit_if` holds."""

    def __enter__(self) -> "Loop":
        self._start, self._end = _create_labels(2)
        emit(VOID, f"br label %{self._start}\n{self._start}:")
        return self

    def exit_if(self, condition: Value) -> None:
        (body,) = _create_labels(1)
        emit(VOID, f"br {condition}, label %{self._end}, label %{body}\n{body}:")

    def __exit__(self, *_: object) -> None:
        emit(VOID, f"br label %{self._start}\n{self._end}:")


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Operand]:
    """Like `range`, but the body is traced once. It must not `break`."""
    is_static = all(isinstance(bound, int) for bound in (start, stop, step))
    if is_static and len(range(start, stop, step)) <= 1:
        yield from range(start, stop, step)
        return
    counter = Variable(start)
    with Loop() as block:
        index = counter.value
        block.exit_if(index >= stop)
        yield index
        counter.value = emit(I64, f"add nsw {index}, {to_value(step, I64).name}")
