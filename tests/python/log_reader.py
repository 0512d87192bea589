"""A reader of a remote's log in a folder, written from docs/reference/log-format.md alone.

It shares nothing with the library, so that it shows whether the page is enough. Change it only to
follow the page.
"""

import json
import math
import struct
from typing import Any, NamedTuple

import patch_reader
from patch_reader import crc32c, require

HEAD = struct.Struct("<8sII7Q4I")
ENTRY = struct.Struct("<5QqQ6I")
ROW = struct.Struct("<4I8Q")
REPORT = struct.Struct("<8sII5Q64s")
ROLE = struct.Struct("<32sQQII")

# In the page's order, each dtype has the bytes in an element, and its name in safetensors and
# `patch_reader`. Those lack complex128, whose values are coded as those of complex64 are.
DTYPES = {
    "float64": (8, "F64"),
    "float32": (4, "F32"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    **{f"int{bits}": (bits // 8, f"I{bits}") for bits in [8, 16, 32, 64]},
    **{f"uint{bits}": (bits // 8, f"U{bits}") for bits in [8, 16, 32, 64]},
    "bool": (1, "BOOL"),
    "complex64": (8, "C64"),
    "complex128": (16, "C64"),
    "float8_e4m3fnuz": (1, "F8_E4M3FNUZ"),
    "float8_e5m2fnuz": (1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (1, "F8_E8M0"),
    "float4_e2m1fn_x2": (1, "F4"),
}


class Entry(NamedTuple):
    id: int
    order: int
    run: int
    number: int
    base: int
    step: int
    size: int
    parts: int
    pieces: int
    table_size: int
    meta_size: int
    checksum: int
    flags: int


class Head(NamedTuple):
    log: int
    sequence: int
    writer: int
    host: int
    highest: int
    kept_mark: int
    archive: int
    epoch: int
    silence: int
    state: int
    flags: int
    entries: list[Entry]


class Row(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    flags: int
    source: int


class Version(NamedTuple):
    """`data` has the bytes of each row, including those that are tied."""

    run: int
    number: int
    step: int
    meta: Any
    rows: list[Row]
    data: list[bytes]


class Role(NamedTuple):
    name: str
    newest: int
    oldest: int
    subscribers: int
    at_newest: int


class Report(NamedTuple):
    host: int
    beat: int
    run: int
    number: int
    bad_entry: int
    name: str
    roles: list[Role]


def parse_head(data):
    """Reads a head or an archive."""
    require(len(data) >= HEAD.size + 4, "the head is too short")
    stored = int.from_bytes(data[-4:], "little")
    require(crc32c(data[:-4]) == stored, "the head has the wrong checksum")
    text, form, count, *fields = HEAD.unpack_from(data)
    require(text == b"WCHEAD\0\0", "this is not a head")
    require(form == 1, "the format is unknown")
    require(len(data) == HEAD.size + ENTRY.size * count + 4, "the head has the wrong size")
    return Head(*fields, [Entry(*entry) for entry in ENTRY.iter_unpack(data[HEAD.size : -4])])


def parse_table(data):
    count = int.from_bytes(data[:8], "little")
    end = 8 + ROW.size * count
    *names, rest = data[end:].split(b"\0")
    require(len(names) == count and not rest, "the table has the wrong number of names")
    rows = []
    for name, row in zip(names, ROW.iter_unpack(data[8:end]), strict=True):
        dtype, dimensions, flags, source, *shape = row
        require(1 <= dtype <= len(DTYPES), "a dtype is unknown")
        require(source <= len(rows), "a tensor is tied to a later one")
        rows.append(
            Row(name.decode(), list(DTYPES)[dtype - 1], tuple(shape[:dimensions]), flags, source)
        )
    return rows


def parse_report(data):
    require(len(data) == REPORT.size + 8 * ROLE.size, "the report has the wrong size")
    text, form, checksum, *fields, name = REPORT.unpack_from(data)
    require(text == b"WCHOST\0\0", "this is not a report")
    require(form == 1, "the format is unknown")
    require(crc32c(data[16:]) == checksum, "the report has the wrong checksum")
    rows = ROLE.iter_unpack(data[REPORT.size :])
    roles = [Role(role.rstrip(b"\0").decode(), *rest) for role, *rest in rows if any(rest)]
    return Report(*fields, name.rstrip(b"\0").decode(), roles)


def split_patches(data):
    """Returns the patches that lie one after another in these bytes."""
    patches = []
    while data:
        start = patch_reader.HEADER.size
        require(len(data) >= start, "a patch ends in its header")
        end = start + patch_reader.ENTRY.size * patch_reader.HEADER.unpack_from(data)[2]
        require(len(data) >= end, "a patch ends in its table")
        end += 4 + sum(size for _, size, _ in patch_reader.ENTRY.iter_unpack(data[start:end]))
        patches.append(data[:end])
        data = data[end:]
    return patches


class Log:
    """The log in a folder, which is `REMOTE/NAME`."""

    def __init__(self, folder):
        self.folder = folder
        try:
            self.head = parse_head((folder / "head").read_bytes())
        except (FileNotFoundError, ValueError):
            self.head = parse_head((folder / "head.backup").read_bytes())
        self.archives = []
        older = self.head.archive
        while older:
            archive = parse_head(self._object(older, "archive"))
            require(archive.archive < older, "an archive names a later one")
            self.archives.append(archive)
            older = archive.archive
        entries = [entry for head in [self.head, *self.archives] for entry in head.entries]
        self.entries = sorted(entries, key=lambda entry: (entry.order, entry.number, entry.id))
        self._made = {}

    def _object(self, identity, ending):
        return (self.folder / f"{self.head.log:016x}-{identity:016x}.{ending}").read_bytes()

    def open(self, entry):
        """Returns the entry's rows, which only a keyframe has, its meta, and its patches."""
        parts = [self._object(entry.id, number) for number in range(entry.parts)]
        require(sum(map(len, parts)) == entry.size, "the parts have the wrong size")
        end = entry.table_size + entry.meta_size
        front, parts[0] = parts[0][:end], parts[0][end:]
        require(crc32c(front) == entry.checksum, "the table or the meta has the wrong checksum")
        rows = None if entry.base else parse_table(front[: entry.table_size])
        meta = json.loads(front[entry.table_size :]) if entry.meta_size else None
        return rows, meta, [patch for part in parts for patch in split_patches(part)]

    def make(self, entry):
        """Returns the version that this entry gives."""
        if entry.id not in self._made:
            self._made[entry.id] = self._make(entry)
        return self._made[entry.id]

    def version(self, run, number):
        """Makes a version from a keyframe if it has one, and otherwise from its patch."""
        entries = [each for each in self.entries if (each.run, each.number) == (run, number)]
        require(number and entries, "the log does not have that version")
        return self.make(min(entries, key=lambda entry: entry.base))

    def newest(self):
        last = [entry for entry in self.head.entries if entry.number][-1]
        return self.version(last.run, last.number)

    def _make(self, entry):
        rows, meta, patches = self.open(entry)
        if entry.base:
            require(entry.base < entry.number, "a base is not older than its patch")
            base = self.version(entry.run, entry.base)
            named, rows, data = (entry.run, entry.base), base.rows, base.data
        else:
            named = (0, 0)
            data = [bytes(math.prod(row.shape) * DTYPES[row.dtype][0]) for row in rows]
        tensors = [
            patch_reader.Tensor(DTYPES[row.dtype][1], data[index] if row.source == index else b"")
            for index, row in enumerate(rows)
        ]
        covered = []
        for patch in patches:
            covered += [each.piece for each in patch_reader.parse(patch).entries]
            *result, tensors = patch_reader.apply(patch, patch_reader.Model(*named, tensors))
            require(result == [entry.run, entry.number], "a patch is for another version")
        require(len(covered) == len(set(covered)), "a piece is covered twice")
        require(len(covered) == entry.pieces, "the parts cover the wrong number of pieces")
        owners = [index for index, _ in patch_reader.pieces(tensors)]
        changed = {owners[piece] for piece in covered} if entry.base else set(owners)
        require(len(covered) == sum(owner in changed for owner in owners), "a piece is not covered")
        data = [tensors[row.source].data for row in rows]
        return Version(entry.run, entry.number, entry.step, meta, rows, data)
