"""Vector code for kernels, written as Python and generated as portable LLVM.

LLVM turns it into AVX2, SSE or NEON. It uses integers only, so every CPU gives the same results.
Shuffles stay inside each 16-byte half of a vector, where x86 has one instruction for them.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

VECTOR, HALF = 32, 16  # bytes
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
BYTES, SHORTS, INTS = (ir.VectorType(kind, 8 * VECTOR // kind.width) for kind in (I8, I16, I32))
HALF_BYTES, HALF_SHORTS = ir.VectorType(I8, HALF), ir.VectorType(I16, HALF // 2)


def _operator(name: str) -> Callable[["Register", "Register | int"], "Register"]:
    def apply(self: "Register", other: "Register | int") -> "Register":
        return self.apply(name, self.ir, self.operand(other).ir)

    return apply


class Register:
    """An integer or a vector of integers in the code being generated. Arithmetic wraps around."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir, self.type = builder, value, value.type

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    unsigned_shift = _operator("lshr")

    def apply(self, instruction: str, *operands: Any) -> "Register":
        return Register(self.builder, getattr(self.builder, instruction)(*operands))

    def constant(self, *numbers: int, kind: Any = None) -> "Register":
        """The numbers, repeated to fill a register of this one's type or of `kind`."""
        kind = kind or self.type
        if isinstance(kind, ir.VectorType):
            return Register(self.builder, kind(list(numbers) * (kind.count // len(numbers))))
        return Register(self.builder, kind(*numbers))

    def view(self, kind: Any) -> "Register":
        """The same bits as another type."""
        return self.apply("bitcast", self.ir, kind)

    def repeated(self, kind: Any) -> "Register":
        """This integer in every element of a vector."""
        element = self.apply("trunc", self.ir, kind.element)
        return element.view(ir.VectorType(kind.element, 1)).shuffle([0] * kind.count)

    def widened(self, element: Any, *, signed: bool) -> "Register":
        return self.apply("sext" if signed else "zext", self.ir, self._of(element))

    def truncated(self, element: Any) -> "Register":
        return self.apply("trunc", self.ir, self._of(element))

    def _of(self, element: Any) -> Any:
        is_vector = isinstance(self.type, ir.VectorType)
        return ir.VectorType(element, self.type.count) if is_vector else element

    def operand(self, other: "Register | int") -> "Register":
        """A number becomes a constant of this register's type."""
        return other if isinstance(other, Register) else self.constant(other)

    def compare(self, comparison: str, other: "Register | int") -> "Register":
        return self.apply("icmp_signed", comparison, self.ir, self.operand(other).ir)

    def shuffle(self, picks: Iterable[int], other: "Register | None" = None) -> "Register":
        """The elements of these numbers. Those of `other` are numbered after this one's."""
        picks = list(picks)
        mask = ir.VectorType(I32, len(picks))(picks)
        return self.apply("shuffle_vector", self.ir, (other or self).ir, mask)

    def shuffle_halves(self, picks: Iterable[int], other: "Register | None" = None) -> "Register":
        """`shuffle` in each half by itself: a half's elements are numbered, then `other`'s."""
        picks, half = list(picks), self.type.count // 2
        numbers = [start + i + (half if i >= half else 0) for start in (0, half) for i in picks]
        return self.shuffle(numbers, other)

    def halves(self) -> list["Register"]:
        half = self.type.count // 2
        return [self.shuffle(range(start, start + half)) for start in (0, half)]

    def joined(self, other: "Register") -> "Register":
        """The inverse of `halves`."""
        return self.shuffle(range(2 * self.type.count), other)

    def minimum(self, other: "Register | int") -> "Register":
        return self.compare(">", other).choose(self.operand(other), self)

    def maximum(self, other: "Register | int") -> "Register":
        return self.compare("<", other).choose(self.operand(other), self)

    def clipped(self, least: int, most: int) -> "Register":
        return self.minimum(most).maximum(least)

    def __abs__(self) -> "Register":
        negative = self.builder.icmp_signed("<", self.ir, self.constant(0).ir)
        return self.apply("select", negative, (self.constant(0) - self).ir, self.ir)

    def choose(self, then: "Register", otherwise: "Register") -> "Register":
        """Of the result of `compare`."""
        return self.apply("select", self.ir, then.ir, otherwise.ir)

    def trailing_zeros(self) -> "Register":
        """Of an integer that is not 0."""
        return self.apply("cttz", self.ir, ir.IntType(1)(1))

    def matches(self, number: int) -> "Register":
        """An integer with a bit for each element that equals `number`, the first one lowest."""
        equal = self.apply("icmp_signed", "==", self.ir, self.constant(number).ir)
        return self.apply("zext", equal.view(ir.IntType(self.type.count)).ir, I64)


class Memory:
    """A flat array, read and written at any element and without alignment."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(array_type)(context, builder, value)
        self._item_size = array_type.dtype.bitwidth // 8
        self._start, self._step = 0, 1

    def part(self, start: int, step: int) -> "Memory":
        """The elements `[start::step]`."""
        part = copy(self)
        part._start, part._step = start, step
        return part

    def load(self, at: Register | int, kind: Any) -> Register:
        return Register(self._builder, self._builder.load(self._pointer(at, kind), align=1))

    def number(self, at: Register | int, kind: Any, *, signed: bool = False) -> Register:
        """A narrower integer, as one of 64 bits."""
        return self.load(at, kind).widened(I64, signed=signed)

    def store(self, at: Register | int, value: Register) -> None:
        self._builder.store(value.ir, self._pointer(at, value.type), align=1)

    def _pointer(self, at: Register | int, kind: Any) -> Any:
        builder, number = self._builder, at.ir if isinstance(at, Register) else I64(at)
        first = builder.add(builder.mul(number, I64(self._step)), I64(self._start))
        if self._context.enable_boundscheck:
            items = self._context.get_abi_sizeof(kind) // self._item_size
            for index in (first, builder.add(first, I64(items - 1))):
                cgutils.do_boundscheck(self._context, builder, index, self._array.nitems)
        return builder.bitcast(builder.gep(self._array.data, [first]), kind.as_pointer())


class Variable:
    """A register that a loop changes."""

    def __init__(self, first: Register) -> None:
        self._builder = first.builder
        self._slot = cgutils.alloca_once_value(first.builder, first.ir)

    def get(self) -> Register:
        return Register(self._builder, self._builder.load(self._slot))

    def set(self, value: Register) -> None:
        self._builder.store(value.ir, self._slot)

    def add(self, term: Register) -> None:
        self.set(self.get() + term)


@contextmanager
def loop(count: Register) -> Iterator[Register]:
    """The code generated in this block runs for each number below `count`."""
    with cgutils.for_range(count.builder, count.ir) as running:
        yield Register(count.builder, running.index)


@contextmanager
def loop_while(condition: Callable[[], Register]) -> Iterator[None]:
    builder = (first := condition()).builder
    body, end = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(first.ir, body, end)
    builder.position_at_end(body)
    yield
    builder.cbranch(condition().ir, body, end).set_weights([999, 1])
    builder.position_at_end(end)


def rarely(condition: Register) -> Any:
    """The code generated in this block runs if the condition holds, and lies out of the way."""
    return condition.builder.if_then(condition.ir, likely=False)


def either(condition: Register) -> Any:
    """Gives two blocks: for when the condition holds, and for when it does not."""
    return condition.builder.if_else(condition.ir)


def rarely_else(condition: Register) -> Any:
    """`either`, for a condition that seldom holds."""
    return condition.builder.if_else(condition.ir, likely=False)


def generated(function: Callable[..., Register | None]) -> Callable[..., Any]:
    """A function that kernels call, whose Python runs at compile time to write its instructions.

    An array arrives as `Memory` and a number as a 64-bit `Register`. It returns such a register if
    it is annotated so, and otherwise nothing.
    """
    own = inspect.signature(function)
    result = types.int64 if own.return_annotation is Register else types.void

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            Memory(context, builder, kind, value)
            if isinstance(kind, types.Array)
            else Register(builder, value)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        returned = function(*arguments)
        return context.get_dummy_value() if returned is None else returned.ir

    @wraps(function)
    def choose_types(typing_context: Any, *kinds: Any) -> Any:
        kinds = tuple(kind if isinstance(kind, types.Array) else types.int64 for kind in kinds)
        return result(*kinds), generate

    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    signature = inspect.Signature([first, *own.parameters.values()])
    choose_types.__signature__ = signature  # type: ignore[attr-defined]
    compiled: Callable[..., Any] = intrinsic(choose_types)
    return compiled


def interleave(a: Register, b: Register) -> list[Register]:
    """Alternate the elements of `a` and `b`: the first half of each half, then the rest."""
    half = a.type.count // 2
    return [
        a.shuffle_halves(
            (i + side for i in range(start, start + half // 2) for side in (0, half)), b
        )
        for start in (0, half // 2)
    ]


def _avx2(name: str, kind: Any, a: Register, b: Register) -> Register | None:
    """The x86 instruction itself, where there is one. Given AVX-512, LLVM picks slower ones."""
    if "+avx2" not in cpu_target.target_context.codegen().magic_tuple()[2].split(","):
        return None
    signature = ir.FunctionType(kind, [a.type, b.type])
    function = cgutils.get_or_insert_function(a.builder.module, signature, f"llvm.x86.avx2.{name}")
    return a.apply("call", function, [a.ir, b.ir])


def narrow(a: Register, b: Register) -> Register:
    """Saturate into one vector: ints to shorts, or shorts to unsigned bytes.

    Each half holds that half of `a` and then of `b`, which undoes `interleave` with zeros.
    """
    both = a.shuffle_halves(range(a.type.count), b)
    if a.type == INTS:
        return _avx2("packssdw", SHORTS, a, b) or both.clipped(-32768, 32767).truncated(I16)
    return _avx2("packuswb", BYTES, a, b) or both.clipped(0, 255).truncated(I8)


def dot_pairs(shorts: Register, weights: Register) -> Register:
    """Multiply sixteen shorts by their weights, and add neighbours into eight ints."""
    a, b = shorts.view(SHORTS), weights.view(SHORTS)
    if sums := _avx2("pmadd.wd", INTS, a, b):
        return sums
    products = a.widened(I32, signed=True) * b.widened(I32, signed=True)
    return products.shuffle(range(0, 16, 2)) + products.shuffle(range(1, 16, 2))


def multiply_high(shorts: Register, factor: Register | int) -> Register:
    """The high 16 bits of each product."""
    factors = shorts.operand(factor)
    if high := _avx2("pmulh.w", SHORTS, shorts, factors):
        return high
    products = shorts.widened(I32, signed=True) * factors.widened(I32, signed=True)
    return products.unsigned_shift(16).truncated(I16)


def multiply_rounded(shorts: Register, factor: int) -> Register:
    """Each times `factor / 32768`, to the nearest whole number."""
    factors = shorts.constant(factor)
    if rounded := _avx2("pmul.hr.sw", SHORTS, shorts, factors):
        return rounded
    products = shorts.widened(I32, signed=True) * factors.widened(I32, signed=True)
    return ((products + (1 << 14)) >> 15).truncated(I16)
