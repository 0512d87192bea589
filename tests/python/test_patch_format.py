"""The page on the patch format is enough to read the fixtures, and the fixtures exercise it."""

import json
import struct
from pathlib import Path

import pytest

import patch_reader
from patch_reader import Bits, Model, Tensor, apply, crc32c, parse, pieces

FIXTURES = Path(__file__).parents[1] / "patch" / "fixtures"
RUN = 0x0123456789ABCDEF


def load(name):
    """Returns the tensors of a safetensors file, in the order in which their bytes lie."""
    file = (FIXTURES / name).read_bytes()
    (size,) = struct.unpack_from("<Q", file)
    header, data = json.loads(file[8 : 8 + size]), file[8 + size :]
    del header["__metadata__"]
    entries = sorted(header.values(), key=lambda entry: entry["data_offsets"])
    return [Tensor(entry["dtype"], data[slice(*entry["data_offsets"])]) for entry in entries]


BASE = Model(RUN, 7, load("base.safetensors"))
RESULT = Model(0xFEDCBA9876543210, 9, load("result.safetensors"))
ALL = (FIXTURES / "all.patch").read_bytes()
PARTIAL = (FIXTURES / "partial.patch").read_bytes()
PIECES = pieces(BASE.tensors)


def packed(text):
    """Returns the bytes of bits that are written in the order of the stream."""
    digits = text.replace(" ", "")
    return int(digits[::-1], 2).to_bytes((len(digits) + 7) // 8, "little")


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def kind(entry):
    _, span = PIECES[entry.piece]
    return {0: "unchanged", span.stop - span.start: "whole"}.get(len(entry.code), "coded")


@pytest.mark.parametrize("patch", [ALL, PARTIAL], ids=["all", "partial"])
def test_a_fixture_turns_the_base_into_exactly_the_result(patch):
    assert apply(patch, BASE) == RESULT


def test_the_checksum_has_the_check_value_on_the_page():
    assert crc32c(b"123456789") == 0xE3069283


@pytest.mark.parametrize(("text", "number"), [("1 10", 1), ("001 110", 11)])
def test_the_numbers_on_the_page_are_read_as_it_says(text, number):
    bits = Bits(packed(text))
    assert (bits.number(2), bits.position) == (number, len(text.replace(" ", "")))


def test_a_patch_that_is_cut_anywhere_or_goes_on_is_refused():
    for patch in [*(ALL[:size] for size in range(len(ALL))), ALL + b"\0"]:
        with pytest.raises(ValueError, match="the patch ends"):
            apply(patch, BASE)


def test_damage_to_any_byte_before_the_codes_is_refused():
    for offset in range(52 + 12 * len(PIECES)):
        with pytest.raises(ValueError, match=r"not a patch|format|table|header"):
            apply(flipped(ALL, offset), BASE)


@pytest.mark.parametrize("wanted", ["whole", "coded"])
def test_damage_to_a_code_is_refused(wanted):
    code = next(entry.code for entry in parse(ALL).entries if kind(entry) == wanted)
    with pytest.raises(ValueError):
        apply(flipped(ALL, ALL.index(code) + len(code) // 2), BASE)


@pytest.mark.parametrize(
    ("base", "complaint"),
    [
        (BASE._replace(run=RUN + 1), "another base"),
        (BASE._replace(version=8), "another base"),
        (BASE._replace(tensors=RESULT.tensors), "wrong checksum"),
        (BASE._replace(tensors=BASE.tensors[:1]), "does not exist"),
    ],
    ids=["run", "version", "values", "tensors"],
)
def test_a_wrong_base_is_refused(base, complaint):
    with pytest.raises(ValueError, match=complaint):
        apply(ALL, base)


EMPTY_CLASS = "0 1000000"
NO_CHANGE = EMPTY_CLASS * 8 + "0" * 9


@pytest.mark.parametrize(
    ("numbers", "code", "complaint"),
    [
        ([0, 0], b"", "do not rise"),
        ([0], bytes(17), "longer than its piece"),
        ([0], packed("0" + "0" * 26 + "1" + "0" * 32), "too long"),
        ([0], packed("0 1100000 00000 1"), "outside its class"),
        ([0], packed(NO_CHANGE)[:-1], "ends after its code"),
        ([0], packed(NO_CHANGE) + b"\0", "after its last field"),
    ],
    ids=["order", "size", "number", "index", "short", "long"],
)
def test_a_patch_that_breaks_a_rule_is_refused_though_its_checksums_hold(numbers, code, complaint):
    piece = bytes(16)
    head = struct.pack("<8sIIQQQQ", b"WCPATCH", 1, len(numbers), RUN, 1, RUN, 2)
    head += b"".join(struct.pack("<III", number, len(code), crc32c(piece)) for number in numbers)
    patch = head + struct.pack("<I", crc32c(head)) + code * len(numbers)
    with pytest.raises(ValueError, match=complaint):
        apply(patch, Model(RUN, 1, [Tensor("U8", piece)]))


def test_the_fixtures_have_unchanged_whole_and_coded_pieces():
    assert {kind(entry) for entry in parse(ALL).entries} == {"unchanged", "whole", "coded"}


def test_the_fixtures_have_a_coded_piece_for_every_layout_of_a_value():
    coded = [PIECES[entry.piece] for entry in parse(ALL).entries if kind(entry) == "coded"]
    layouts = {patch_reader.DTYPES[BASE.tensors[index].dtype] for index, _ in coded}
    assert layouts == set(patch_reader.DTYPES.values())


def test_the_fixtures_have_plain_and_inverted_classes_with_and_without_listed_values(monkeypatch):
    seen, read_class = set(), patch_reader.read_class

    def watched(bits, size):
        inverted, listed = read_class(bits, size)
        if size:
            seen.add((bool(inverted), bool(listed)))
        return inverted, listed

    monkeypatch.setattr(patch_reader, "read_class", watched)
    apply(ALL, BASE)
    assert seen == {(False, False), (False, True), (True, False), (True, True)}


def test_the_fixtures_change_both_pieces_of_a_tensor_of_two():
    changed = [PIECES[entry.piece][0] for entry in parse(ALL).entries if entry.code]
    assert any(changed.count(index) == 2 for index in changed)


def test_one_fixture_covers_every_piece_and_the_other_does_not():
    every = set(range(len(PIECES)))
    assert {entry.piece for entry in parse(ALL).entries} == every
    assert {entry.piece for entry in parse(PARTIAL).entries} < every
