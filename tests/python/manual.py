"""Reads the manual: its pages, their fenced blocks, their code spans and their anchors."""

import itertools
import re
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
}

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    text: str

    def run(self, **given):
        """Runs it as Python with the names that it assumes, and returns the names that it left."""
        exec(compile("\n" * self.line + self.text, ROOT / self.page, "exec"), given)
        return given

    def start(self, **given):
        """The same on a thread that cannot keep a failed test from ending. Returns a future."""
        future = Future()

        def work():
            try:
                future.set_result(self.run(**given))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future


def blocks(page, *languages):
    text = PAGES[page]
    return [
        Block(page, text.count("\n", 0, fence.start(2)), fence[2])
        for fence in _FENCE.finditer(text)
        if fence[1] in languages
    ]


def session(page):
    """Each shell block, with the `text` block after it that shows its output, or with None."""
    fences = [*_FENCE.findall(PAGES[page]), ("", "")]
    for (language, command), (following, shown) in itertools.pairwise(fences):
        if language == "sh":
            yield command, shown if following == "text" else None


def languages(page):
    return {fence[1] for fence in _FENCE.finditer(PAGES[page])}


def prose(page):
    return _FENCE.sub("", PAGES[page])


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def links(page):
    """Each relative link, as the path that it leads to and its anchor."""
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
