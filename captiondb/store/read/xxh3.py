"""XXH3-64 for kernels, so that a batch's checksums are checked as it is read, without the GIL.

The xxhash package takes the GIL back after every value. It writes all checksums, and has the last
word on any value that is not confirmed here. The names are those of the specification.
"""

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from captiondb.runtime import simd
from captiondb.runtime.native import leaf
from captiondb.runtime.simd import I64, Memory, Register, Variable

_SHORTEST, _LONGEST_MEDIUM = 17, 240  # bytes

_SECRET = np.frombuffer(
    bytes.fromhex(
        "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
        "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
        "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
        "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
        "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
        "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
    ),
    np.uint8,
)
_PRIME32 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIME64 = (
    *(0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5),
)
_STRIPE, _STRIPES_PER_BLOCK = 64, 16
_LANES, _I128 = ir.VectorType(I64, 8), ir.IntType(128)


def _folded_product(a: Register, b: Register) -> Register:
    product = a.widened(_I128, signed=False) * b.widened(_I128, signed=False)
    return (product ^ product.unsigned_shift(64)).truncated(I64)


def _avalanche(value: Register) -> Register:
    value = (value ^ value.unsigned_shift(37)) * 0x165667919E3779F9
    return value ^ value.unsigned_shift(32)


def _swapped(word: Register) -> Register:
    return word.apply("bswap", word.ir)


@simd.generated
def _is_checksum(
    secret: Memory,
    data: Memory,
    at: Register,
    table: Register,
    table_length: Register,
    position: Register,
    seed: Register,
) -> Register:
    """The hash of 9 to 16 bytes, given as their first word and their last."""
    last = _swapped(position)
    low = (table | last << (table_length * 8 & 63)) ^ (
        secret.load(24, I64) ^ secret.load(32, I64)
    ) + seed
    high = last ^ (secret.load(40, I64) ^ secret.load(48, I64)) - seed
    due = _avalanche(table_length + 8 + _swapped(low) + high + _folded_product(low, high))
    return due.compare("==", _swapped(data.load(at, I64))).widened(I64, signed=False)


@simd.generated
def _medium(secret: Memory, data: Memory, start: Register, length: Register) -> Register:
    total = Variable(length * _PRIME64[0])

    def mix(at: Register, secret_at: Register) -> None:
        words = [data.load(start + at + i, I64) ^ secret.load(secret_at + i, I64) for i in (0, 8)]
        total.add(_folded_product(*words))

    with simd.rarely_else(length.compare("<=", 128)) as (from_both_ends, in_order):
        with from_both_ends, simd.loop((length + 31) >> 5) as i:
            mix(i * 16, i * 32)
            mix(length - i * 16 - 16, i * 32 + 16)
        with in_order:
            with simd.loop(length.constant(8)) as i:
                mix(i * 16, i * 16)
            total.set(_avalanche(total.get()))
            with simd.loop((length >> 4) - 8) as i:
                mix(i * 16 + 128, i * 16 + 3)
            mix(length - 16, length.constant(119))
    return _avalanche(total.get())


@simd.generated
def _long(secret: Memory, data: Memory, start: Register, length: Register) -> Register:
    firsts = _PRIME32[2], *_PRIME64[:4], _PRIME32[1], _PRIME64[4], _PRIME32[0]
    lanes = Variable(start.constant(*firsts, kind=_LANES))

    def accumulate(at: Register, secret_at: Register | int) -> None:
        words = data.load(start + at, _LANES)
        keyed = words ^ secret.load(secret_at, _LANES)
        swapped = words.shuffle(lane ^ 1 for lane in range(8))
        lanes.add(swapped + (keyed & 0xFFFFFFFF) * keyed.unsigned_shift(32))

    with simd.loop((length - 1) >> 6) as stripe:
        in_block = stripe & _STRIPES_PER_BLOCK - 1
        accumulate(stripe * _STRIPE, in_block * 8)
        with simd.rarely(in_block.compare("==", _STRIPES_PER_BLOCK - 1)):
            scrambled = lanes.get() ^ lanes.get().unsigned_shift(47) ^ secret.load(128, _LANES)
            lanes.set(scrambled * _PRIME32[0])
    accumulate(length - _STRIPE, 121)
    keyed, total = lanes.get() ^ secret.load(11, _LANES), length * _PRIME64[0]
    for lane in range(0, 8, 2):
        total += _folded_product(*(keyed.shuffle([lane + i]).view(I64) for i in range(2)))
    return _avalanche(total)


@leaf
def digest_of_range(data: NDArray[np.uint8], start: int, length: int) -> int:
    """0 for a very short one."""
    if length < _SHORTEST:
        return 0
    if length > _LONGEST_MEDIUM:
        digest: int = _long(_SECRET, data, start, length)
    else:
        digest = _medium(_SECRET, data, start, length)
    return digest


@leaf
def confirmed_digest(
    data: NDArray[np.uint8], start: int, length: int, table: int, table_length: int, position: int
) -> int:
    """A payload's digest if the checksum that follows it holds, and otherwise 0.

    `table` is the table's name as a little-endian number. A very short payload is not confirmed.
    """
    if length < _SHORTEST:
        return 0
    if length > _LONGEST_MEDIUM:
        digest: int = _long(_SECRET, data, start, length)
    else:
        digest = _medium(_SECRET, data, start, length)
    holds = _is_checksum(_SECRET, data, start + length, table, table_length, position, digest)
    return digest if holds else 0
