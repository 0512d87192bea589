"""Fails if a test did not run, unless skips.txt allows that.

It reads the JUnit reports that CTest and pytest leave in build/reports. Each skip there must match
a line of skips.txt. Each test in the sources must be in some report, since a test that is never
built, registered or selected leaves no skip behind.
"""

import ast
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]


class Result(NamedTuple):
    """What became of one test in one run."""

    place: str  # RUN/SUITE/TEST, or RUN/SUITE for what CTest knows by name
    test: str  # the same in every run that has this test
    skip: str | None  # the message, if it was skipped


class Allowance(NamedTuple):
    """One line of skips.txt."""

    place: str
    message: str
    may_never_run: bool


def ctest_results(run: str, entry: ElementTree.Element) -> Iterator[Result]:
    """One result for each case that the harness printed, or else one for the whole program."""
    suite = entry.attrib["name"]
    skip, has_cases = None, False
    for line in entry.findtext("system-out", "").splitlines():
        if line.startswith("skipped: "):
            skip = line.removeprefix("skipped: ")
        elif case := re.fullmatch(r"(ok  |skip|FAIL) (\w+)", line):
            if case[1] == "skip":
                skip = skip or "no reason given"
            yield Result(f"{run}/{suite}/{case[2]}", case[2], skip)
            skip, has_cases = None, True
    if not has_cases and entry.get("status") not in ("run", "fail"):
        skip = skip or "no reason given"
    yield Result(f"{run}/{suite}", suite, skip)


def pytest_results(run: str, entry: ElementTree.Element) -> Iterator[Result]:
    """An expected failure counts as a skip, and so does a module skipped as it was collected."""
    scope = entry.attrib["classname"].removeprefix("tests.python.").replace(".", "/")
    test = f"{scope}/{entry.attrib['name']}"  # MODULE[/CLASS]/FUNCTION, with any parameters
    skip = None
    if (skipped := entry.find("skipped")) is not None:
        skip = skipped.get("message", "") if scope else skipped.text or ""
    yield Result(f"{run}/{test}", test, skip)


def reported_results() -> Iterator[Result]:
    for report in sorted(ROOT.glob("build/reports/*.xml")):
        read = ctest_results if report.stem.startswith("ctest-") else pytest_results
        for entry in ElementTree.parse(report).iter("testcase"):
            yield from read(report.stem, entry)


def written_tests() -> Iterator[tuple[Path, str]]:
    """Each test whose name stands in the sources, with its file."""
    for file in ROOT.glob("tests/**/*.c"):
        for name in re.findall(r"^TEST\((\w+)\)", file.read_text(), re.MULTILINE):
            yield file, name
    for folder in "bench", "src", "tests":
        for file in ROOT.glob(f"{folder}/**/CMakeLists.txt"):
            for name in re.findall(r"add_test\(NAME ([\w.]+)\s", file.read_text()):
                yield file, name
    for file in ROOT.glob("tests/python/test_*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                yield file, f"{file.stem}/{node.name}"


def allowances() -> Iterator[Allowance]:
    may_never_run = False
    for line in (ROOT / ".ci/skips.txt").read_text().splitlines():
        if line == "[may never run]":
            may_never_run = True
        elif line and not line.startswith("#"):
            place, message = line.split(maxsplit=1)
            yield Allowance(place, message, may_never_run)


def is_listed(result: Result, lines: list[Allowance]) -> bool:
    return any(
        fnmatchcase(result.place, line.place) and fnmatchcase(result.skip or "", line.message)
        for line in lines
    )


def problems(results: list[Result], allowed: list[Allowance]) -> Iterator[str]:
    exceptions = [line for line in allowed if line.may_never_run]
    covered = {r.test for r in results if r.skip is None or is_listed(r, exceptions)}
    for result in results:
        if result.skip is not None and not is_listed(result, allowed):
            yield f"not in .ci/skips.txt: {result.place}  {result.skip}"
        elif result.test not in covered:
            yield f"ran nowhere else: {result.place}  {result.skip}"
    # The sources name a Python test without its parameters, and subclasses may inherit it.
    reported = {re.sub(r"\[.*|/Test\w*", "", result.test) for result in results}
    for file, test in written_tests():
        if test not in reported:
            yield f"in no report: {test}, of {file.relative_to(ROOT)}"


def main() -> int:
    results = list(reported_results())
    found = sorted(problems(results, list(allowances())))
    skips = sum(result.skip is not None for result in results)
    print(*found, f"Checked {skips} skips among {len(results)} results.", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
