"""Turns steps into the Markdown report, and judges the targets."""

from typing import NamedTuple

WITHHELD = "not measured"
FAILURE_LINES = 30
QUOTED_LINES = 150


class Column(NamedTuple):
    key: str
    title: str
    digits: int | None = None  # of a time or a ratio, which only a real GPU's report shows


class Target(NamedTuple):
    title: str
    row: dict
    key: str
    limit: float
    is_floor: bool


TARGETS = [
    *(
        Target(
            f"GPT-2 {what}: at least 0.9 of the device-to-device copy's speed",
            {"table": "copies", "model": "gpt2", "what": what},
            "speed",
            0.9,
            is_floor=True,
        )
        for what in ("publish", "pull")
    ),
    *(
        Target(
            f"Policy publish from {language}: at most 15 µs on the learner's thread",
            {"model": "policy"} | row,
            "thread_us",
            15,
            is_floor=False,
        )
        for language, row in (
            ("C", {"table": "copies", "what": "publish"}),
            ("Python", {"table": "ways", "way": "weightcast"}),
        )
    ),
    *(
        Target(
            f"{title} from publish to usable: at least twice the speed of the better handle way",
            {"table": "ways", "model": model, "way": "weightcast"},
            "speed_over_handles",
            2,
            is_floor=True,
        )
        for title, model in (("Policy", "policy"), ("ResNet-50", "resnet50"), ("GPT-2", "gpt2"))
    ),
]

WRONG = Column("wrong", "Wrong elements")
SECTIONS = {
    "hardware": ("Hardware", [Column("part", "Part"), Column("text", "What")]),
    "copies": (
        "Publish and pull from C, in one process",
        [
            Column("model", "Model"),
            Column("what", "Call"),
            Column("gpu_us", "On the GPU, µs", 1),
            Column("gb_per_s", "GB/s", 0),
            Column("speed", "Speed of the plain copy = 1", 3),
            Column("thread_us", "On the thread, µs", 1),
            Column("thread_p99_us", "Its p99", 1),
            WRONG,
        ],
    ),
    "ways": (
        "From PyTorch, between two processes",
        [
            Column("model", "Model"),
            Column("way", "Way"),
            Column("rounds", "Rounds"),
            Column("thread_us", "On the learner's thread, µs", 1),
            Column("usable_us", "From publish to usable, µs", 1),
            Column("speed", "Speed of the copy = 1", 3),
            Column("speed_over_handles", "Of the better handle way = 1", 3),
            WRONG,
        ],
    ),
    "arrivals": (
        "Other frameworks, and relays",
        [Column("step", "Step"), Column("what", "Checked"), WRONG],
    ),
    "costs": (
        "What calls cost",
        [Column("step", "Step"), Column("what", "Call"), Column("us", "µs", 1)],
    ),
    "latency": (
        "From a publish of the policy until the host can tell that it is done",
        [
            Column("busy", "Busy processes"),
            Column("way", "Told by"),
            Column("rounds", "Rounds"),
            Column("p50_us", "p50, µs", 1),
            Column("p99_us", "p99, µs", 1),
        ],
    ),
    "answers": (
        "What CUDA did",
        [Column("step", "Step"), Column("asked", "Tried"), Column("answer", "Outcome")],
    ),
}


def table(titles, rows):
    def line(cells):
        cells = (" ".join(str(cell).replace("|", "\\|").split()) for cell in cells)
        return f"| {' | '.join(cells)} |"

    return "\n".join([line(titles), line("---" for _ in titles), *map(line, rows)])


def quotation(step, count):
    lines = step.text.strip("\n").splitlines()[-count:]
    return f"### {step.name}\n\n" + "\n".join(f"    {line}".rstrip() for line in lines)


class Report:
    def __init__(self, steps, to_come, machine, simulated):
        self.steps, self.to_come, self.simulated = steps, to_come, simulated
        self.rows = [{"table": "hardware", "part": part, "text": text} for part, text in machine]
        self.rows += [row | {"step": step.name} for step in steps for row in step.rows]

    def verdict(self, target):
        """The figure and what it means. A fast copy of the wrong bytes meets nothing."""
        row = next((row for row in self.rows if target.row.items() <= row.items()), None)
        if row is None or self.simulated:
            return WITHHELD, "not judged"
        figure = row[target.key]
        is_met = figure >= target.limit if target.is_floor else figure <= target.limit
        return f"{figure:.3f}", "met" if is_met and not row["wrong"] else "missed"

    def problems(self):
        bad = [f"{step.name}: {step.result}, {step.note}" for step in self.steps if step.is_bad]
        missed = [f"{t.title}: missed" for t in TARGETS if self.verdict(t)[1] == "missed"]
        return bad + missed + ([f"Not reached: {'; '.join(self.to_come)}"] if self.to_come else [])

    def summary(self):
        skipped = [f"{s.name}: skipped, {s.note}" for s in self.steps if s.result == "skipped"]
        return "\n".join(f"- {line}" for line in (self.problems() or ["Nothing failed"]) + skipped)

    def cell(self, row, column):
        value = row.get(column.key, "")
        if column.digits is None or value == "":
            return value
        return WITHHELD if self.simulated else f"{value:,.{column.digits}f}"

    def section(self, name):
        title, columns = SECTIONS[name]
        rows = [
            [self.cell(r, column) for column in columns] for r in self.rows if r["table"] == name
        ]
        return [f"## {title}", table([column.title for column in columns], rows)] if rows else []

    def outputs(self):
        """Any program's text may hold times, so the simulator's report leaves it to the logs."""
        shown = [
            quotation(step, FAILURE_LINES if step.is_bad else QUOTED_LINES)
            for step in self.steps
            if step.text.strip() and (step.is_bad or (step.quoted and step.result == "ok"))
        ]
        return ["## Output", *shown] if shown and not self.simulated else []

    def markdown(self):
        steps = [
            (step.name, step.result, WITHHELD if self.simulated else round(step.seconds), step.note)
            for step in self.steps
        ]
        targets = [(target.title, *self.verdict(target)) for target in TARGETS]
        parts = [
            f"# weightcast on {'the simulator, not a GPU' if self.simulated else 'a GPU'}",
            self.summary(),
            *self.section("hardware"),
            "## Targets",
            table(["Target", "Median", "Verdict"], targets),
            "## Steps",
            table(["Step", "Result", "Seconds", "Note"], steps),
            *(part for name in SECTIONS if name != "hardware" for part in self.section(name)),
            *self.outputs(),
        ]
        return "\n\n".join(parts) + "\n"
