"""The page on the log's format is enough to read a log, and the library still reads format 1.

`log_fixture.tar` must never change: it stands for the logs that users have stored. If a test here
fails, fix the library, and give a later format a fixture of its own.

Two learners wrote it with `history="all"`, each on a host of its own. `contents`, `step_of` and
`meta_of` say what they published. The host's name in the report is made up.
"""

import hashlib
import json
import math
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest

import weightcast
from log_reader import DTYPES, Log, Role, parse_report
from other_hosts import await_push
from support import PATIENCE

FIXTURE = Path(__file__).with_name("log_fixture.tar")
NAME = "policy"
FIRST, SECOND = range(1, 5), range(5, 167)
LAST = SECOND[-1]
KEPT_BY_FIRST, KEPT_BY_SECOND = 2, 7

# Each tensor's dtype and shape. The one called "tied" is tied to "body". The first learner had a
# module, in which all the others were buffers. Safetensors can store what is under "plain.".
FIRST_TENSORS = {
    "wide": ("complex128", (8,)),
    "plain.body": ("bfloat16", (8, 64)),
    "plain.tied": ("bfloat16", (8, 64)),
    **{
        f"plain.{dtype}_values": (dtype, (128 // size,))
        for dtype, (size, _) in DTYPES.items()
        if dtype != "complex128"
    },
}
SECOND_TENSORS = {
    "body": ("float32", (16, 24)),
    "empty": ("float32", (0, 3)),
    "tied": ("float32", (16, 24)),
    "slow": ("float16", (2, 1, 1, 1, 1, 1, 4, 8)),
    "count": ("int64", ()),
}


def tensors_of(number):
    return FIRST_TENSORS if number in FIRST else SECOND_TENSORS


def contents(number):
    """The bytes of each tensor. A version changes one byte of each, but only every fourth changes
    "slow". The second learner left that out of `only` in the others."""
    result = {}
    for index, (key, (dtype, shape)) in enumerate(tensors_of(number).items()):
        size = math.prod(shape) * DTYPES[dtype][0]
        data = 37 * np.arange(size) + 11 * index + (0 if number in FIRST else 101)
        changes = 0 if size == 0 else number // 4 if key == "slow" else number
        for change in range(1, changes + 1):
            data[7 * change**2 % size] += change % 5 - 2 or 9
        result[key] = (data % (2 if dtype == "bool" else 256)).astype(np.uint8).tobytes()
    return {key: result[key.replace("tied", "body")] for key in result}


def step_of(number):
    return 1000 * (number - 3)


def meta_of(number):
    return {"number": number, "text": "größe"} if number % 3 == 1 else None


def arrays(number):
    """The weights of a version of the second learner."""
    data = contents(number)
    weights = {
        key: np.frombuffer(data[key], dtype).reshape(shape).copy()
        for key, (dtype, shape) in SECOND_TENSORS.items()
    }
    return weights | {"tied": weights["body"]}


def unpack(folder):
    with tarfile.open(FIXTURE) as tar:
        for member in tar:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(tar.extractfile(member).read())
    return folder


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Tests share this copy, and so must not write to it."""
    return Log(unpack(tmp_path_factory.mktemp("remote")) / NAME)


def assert_is_right(version):
    number = version.number
    assert [(row.name, (row.dtype, row.shape)) for row in version.rows] == [
        *tensors_of(number).items()
    ]
    assert version.data == list(contents(number).values())
    assert (version.step, version.meta) == (step_of(number), meta_of(number))


def bytes_in(weights):
    return {key: array.tobytes() for key, array in weights.items()}


def test_the_fixture_has_not_changed():
    digest = hashlib.sha256(FIXTURE.read_bytes()).hexdigest()
    assert digest == "6eaaed2444e4a354ebb191d7eeeed4a75cc13e54ba16265c1b0086c331f35b35"


def test_the_page_is_enough_to_make_every_version(log):
    entries = [entry for entry in log.entries if entry.number]
    assert {entry.number for entry in entries} == {*FIRST, *SECOND}
    for entry in entries:
        assert_is_right(log.make(entry))
    assert log.newest().number == LAST


def test_the_page_explains_the_head_and_its_archive(log):
    head, (archive,) = log.head, log.archives
    assert (head.highest, head.epoch, head.silence, head.state, head.flags) == (LAST, 2, 5000, 1, 1)
    assert archive.log == head.log
    assert head.entries == [entry for entry in log.entries if entry not in archive.entries]
    # The two lists are interleaved, and a patch in the head can have its base in the archive.
    assert head.entries[0].order < archive.entries[-1].order
    assert {entry.base for entry in head.entries} - {0, *(entry.number for entry in head.entries)}

    assert [entry.number for entry in log.entries if entry.flags & 1] == [KEPT_BY_SECOND]
    assert [entry.number for entry in log.entries if entry.flags & 2] == [KEPT_BY_FIRST]
    writers = {(entry.id >> 40, entry.run) for entry in log.entries if entry.number}
    (first_epoch, first_run), (second_epoch, second_run) = sorted(writers)
    assert (first_epoch, second_epoch) == (1, 2)
    assert first_run != second_run


def test_the_page_explains_the_tables(log):
    first, second = (log.open(entry) for entry in log.entries if entry.number == 0)
    assert first[1:] == second[1:] == (None, [])
    assert [row.name for row in first[0] if not row.flags] == ["plain.body", "plain.tied"]
    assert [(row.name, row.source) for row in second[0]] == [
        ("body", 0),
        ("empty", 1),
        ("tied", 0),
        ("slow", 3),
        ("count", 4),
    ]
    # Without "slow", a patch covers one piece fewer.
    assert {entry.pieces for entry in log.entries if entry.base in SECOND} == {2, 3}


def test_the_newest_version_needs_no_archive_and_the_backup_stands_in_for_the_head(remote):
    folder = unpack(remote) / NAME
    (folder / "head").unlink()
    log = Log(folder)
    log.entries = log.head.entries
    assert log.newest().number == LAST
    assert_is_right(log.newest())


def test_the_page_explains_a_report(log):
    (file,) = (log.folder / "hosts").iterdir()
    report = parse_report(file.read_bytes())
    assert file.name == f"{report.host:016x}.report"
    assert (report.run, report.number, report.bad_entry) == (log.newest().run, LAST, 0)
    assert report.name == "robot-7"
    assert report.roles == [
        Role("actor", LAST, KEPT_BY_SECOND, 2, 1),
        Role("judge", LAST, LAST, 1, 1),
    ]


def test_the_command_verifies_every_version(log, new_host):
    listed = new_host().json("log", NAME, log.folder.parent, "--verify")
    assert (listed["learner"], listed["keeps_all"]) == ("finished", True)
    runs = {entry.number: str(entry.run) for entry in log.entries}
    kept = KEPT_BY_FIRST, KEPT_BY_SECOND
    assert [
        tuple(row[key] for key in ["run", "version", "step", "is_kept", "check"])
        for row in listed["versions"]
    ] == [(runs[n], n, step_of(n), n in kept, "whole") for n in [*FIRST, *SECOND]]


@pytest.mark.parametrize("number", [*FIRST, SECOND[0], KEPT_BY_SECOND, 60, 121, LAST])
def test_the_library_saves_a_version(log, tmp_path, number):
    path, prefix = tmp_path / "saved.safetensors", "plain." if number in FIRST else ""
    assert (
        weightcast.save(NAME, path, remote=log.folder.parent, version=number, prefix=prefix)
        == number
    )
    file = path.read_bytes()
    (size,) = struct.unpack_from("<Q", file)
    header, data = json.loads(file[8 : 8 + size]), file[8 + size :]
    metadata = header.pop("__metadata__")
    assert int(metadata["weightcast.step"]) == step_of(number)
    assert json.loads(metadata.get("weightcast.meta", "null")) == meta_of(number)
    assert {
        prefix + key: (entry["dtype"], data[slice(*entry["data_offsets"])])
        for key, entry in header.items()
    } == {
        key: (DTYPES[dtype][1], contents(number)[key])
        for key, (dtype, _) in tensors_of(number).items()
        if key.startswith(prefix)
    }


def test_the_library_knows_the_dtype_that_it_cannot_save(log, tmp_path):
    with pytest.raises(weightcast.Error, match=r'"wide".* complex128'):
        weightcast.save(NAME, tmp_path / "saved.safetensors", remote=log.folder.parent, version=1)


def test_a_subscriber_gets_the_last_version_and_the_kept_one(log, remote):
    weights = arrays(SECOND[0])
    with weightcast.Subscriber(NAME, weights, remote=unpack(remote), timeout=PATIENCE) as sub:
        for asked, number in (None, LAST), (KEPT_BY_SECOND, KEPT_BY_SECOND):
            assert sub.pull(version=asked) == number
            assert bytes_in(weights) == contents(number)
            assert (sub.held.step, sub.held.meta) == (step_of(number), meta_of(number))
            assert sub.held.run == log.newest().run


def test_a_new_learner_resumes_and_continues_the_log(remote):
    weights = arrays(SECOND[0])
    with weightcast.Publisher(NAME, weights, remote=unpack(remote), resume=True) as pub:
        assert (pub.resumed.number, pub.resumed.meta) == (LAST, meta_of(LAST))
        assert bytes_in(weights) == contents(LAST)
        for number in LAST + 1, LAST + 2:
            assert pub.publish(arrays(number), step=step_of(number), meta=meta_of(number)) == number
            await_push(NAME, number)
    continued = Log(remote / NAME)
    versions = [continued.make(entry) for entry in continued.entries if entry.number]
    assert {version.number for version in versions} == set(range(1, LAST + 3))
    for version in versions:
        assert_is_right(version)


def test_the_page_is_enough_for_a_fresh_log_of_several_parts(name, remote):
    weights = {"large": np.arange(9 * 2**18, dtype=np.float32), "small": np.ones(2**18 + 5, "f4")}
    with weightcast.Publisher(name, weights, remote=remote) as pub:
        await_push(name, pub.publish())
        weights["small"][[3, -1]] += 1
        pub.publish(only=["small"])
    fresh = Log(remote / name)
    keyframe, patch = (entry for entry in fresh.entries if entry.number)
    assert (keyframe.parts, keyframe.pieces, patch.base, patch.pieces) == (2, 11, 1, 2)
    assert fresh.newest().data == list(bytes_in(weights).values())
