"""A reader of patches, written from docs/reference/patch-format.md alone.

It shares nothing with the library, so that it shows whether the page is enough. Change it only to
follow the page.
"""

import struct
from typing import NamedTuple

import numpy as np

PIECE_SIZE = 1_048_576
HEADER = struct.Struct("<8sIIQQQQ")
ENTRY = struct.Struct("<III")

# Each dtype, by its name in safetensors, has the bytes in a value and the bits in an exponent.
DTYPES = {
    "F32": (4, 8),
    "BF16": (2, 8),
    "F16": (2, 5),
    **dict.fromkeys(["F8_E5M2", "F8_E5M2FNUZ"], (1, 5)),
    **dict.fromkeys(["F8_E4M3", "F8_E4M3FNUZ"], (1, 4)),
    **dict.fromkeys(["BOOL", "I8", "U8", "F8_E8M0", "F4"], (1, 0)),
    **dict.fromkeys(["I16", "U16"], (2, 0)),
    **dict.fromkeys(["I32", "U32", "I64", "U64", "F64", "C64"], (4, 0)),
}


class Tensor(NamedTuple):
    dtype: str
    data: bytes


class Model(NamedTuple):
    run: int
    version: int
    tensors: list[Tensor]


class Entry(NamedTuple):
    piece: int
    code: bytes
    checksum: int


class Patch(NamedTuple):
    """The base and the result are each a run and a version number."""

    base: tuple[int, int]
    result: tuple[int, int]
    entries: list[Entry]


def require(condition, complaint):
    if not condition:
        raise ValueError(complaint)


def crc_of_byte(register):
    for _ in range(8):
        register = (register >> 1) ^ (0x82F63B78 if register & 1 else 0)
    return register


CRC_TABLE = [crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    register = 0xFFFFFFFF
    for byte in data:
        register = (register >> 8) ^ CRC_TABLE[(register ^ byte) & 0xFF]
    return register ^ 0xFFFFFFFF


class Bits:
    """The stream of bits in a code."""

    def __init__(self, code):
        self.code = code
        self.position = 0

    def left(self):
        return 8 * len(self.code) - self.position

    def field(self, width):
        require(width <= self.left(), "a field ends after its code")
        byte, bit = divmod(self.position, 8)
        self.position += width
        window = int.from_bytes(self.code[byte : (self.position + 7) // 8], "little")
        return (window >> bit) % 2**width

    def number(self, order):
        zeros = 0
        while not self.field(1):
            zeros += 1
        require(order + zeros <= 31, "a number is too long")
        if zeros == 0:
            return self.field(order)
        width = order + zeros - 1
        return 2**width + self.field(width)


def read_class(bits, size):
    """Returns whether a class is inverted, and the indices that it lists."""
    inverted = bits.field(1)
    count = bits.number(6)
    order = bits.field(5) if count else 0
    listed, index = [], -1
    for _ in range(count):
        index += 1 + bits.number(order)
        require(index < size, "an index lies outside its class")
        listed.append(index)
    return inverted, listed


def read_subset(bits, exponents, exponent_bits):
    """Returns the rising indices of the members, among values that have these exponents."""
    limits = [bits.field(exponent_bits) for _ in range(3)]
    classes = np.select([exponents < limit for limit in limits], [0, 1, 2], default=3)
    is_member = np.zeros(len(exponents), bool)
    for number in range(4):
        indices = np.flatnonzero(classes == number)
        inverted, listed = read_class(bits, len(indices))
        is_member[indices] = inverted
        is_member[indices[listed]] = not inverted
    return np.flatnonzero(is_member)


def apply_changes(code, piece, dtype):
    size, exponent_bits = DTYPES[dtype]
    width = 8 * size
    values = np.frombuffer(piece, f"<u{size}").astype(np.int64)
    exponents = (values >> (width - 1 - exponent_bits)) % 2**exponent_bits

    bits = Bits(code)
    changed = read_subset(bits, exponents, exponent_bits)
    signs = np.array([-1 if bits.field(1) else 1 for _ in changed], np.int64)
    larger = read_subset(bits, exponents[changed], exponent_bits)
    scale = bits.field(9)
    orders = np.clip(scale - exponents[changed[larger]], 0, width - 2)
    steps = np.ones_like(signs)
    steps[larger] = [2 + bits.number(order) for order in orders.tolist()]
    require(bits.left() < 8, "a code goes on after its last field")

    values[changed] += signs * steps
    return (values % 2**width).astype(f"<u{size}").tobytes()


def parse(patch):
    """Takes the bytes of a patch apart, and checks all that can be checked without the base."""
    require(len(patch) >= HEADER.size, "the patch ends in its header")
    text, form, count, *versions = HEADER.unpack_from(patch)
    require(text == b"WCPATCH\0", "this is not a patch")
    require(form == 1, "the format is unknown")
    table_end = HEADER.size + ENTRY.size * count
    position = table_end + 4
    require(len(patch) >= position, "the patch ends in its table")
    stored = int.from_bytes(patch[table_end:position], "little")
    require(crc32c(patch[:table_end]) == stored, "the header has the wrong checksum")

    entries = []
    for piece, size, checksum in ENTRY.iter_unpack(patch[HEADER.size : table_end]):
        require(not entries or piece > entries[-1].piece, "the piece numbers do not rise")
        entries.append(Entry(piece, patch[position : position + size], checksum))
        position += size
    require(position == len(patch), "the last code does not end where the patch ends")
    return Patch(tuple(versions[:2]), tuple(versions[2:]), entries)


def pieces(tensors):
    """Returns each piece as the index of its tensor and a slice of that tensor's bytes."""
    return [
        (index, slice(start, min(start + PIECE_SIZE, len(tensor.data))))
        for index, tensor in enumerate(tensors)
        for start in range(0, len(tensor.data), PIECE_SIZE)
    ]


def apply(patch, base):
    """Returns the result, in which a piece that the patch does not cover is as in the base."""
    named_base, named_result, entries = parse(patch)
    require(named_base == (base.run, base.version), "the patch is for another base")
    places = pieces(base.tensors)
    result = [Tensor(dtype, bytearray(data)) for dtype, data in base.tensors]
    for number, code, checksum in entries:
        require(number < len(places), "a piece does not exist")
        index, span = places[number]
        dtype, data = result[index]
        piece = data[span]
        require(len(code) <= len(piece), "a code is longer than its piece")
        if len(code) == len(piece):
            piece = code
        elif code:
            piece = apply_changes(code, piece, dtype)
        require(crc32c(piece) == checksum, "a piece has the wrong checksum")
        data[span] = piece
    return Model(*named_result, [Tensor(dtype, bytes(data)) for dtype, data in result])
