"""The results of compare.py as Markdown, with a verdict on each target, and as a plot."""

import itertools
import math

LIMIT = "flat copy"
WINDOW_SHARE = 0.02  # the target for a pull of GPT-2 without a copy, in pulls with one


def duration(us):
    value, unit = (us / 1e6, "s") if us >= 1e6 else (us / 1e3, "ms") if us >= 1e3 else (us, "µs")
    return f"{value:.{(value < 10) + (value < 100)}f} {unit}"


def megabytes(size):
    return f"{size / 1e6:,.1f}"


def table(head, rows, labels=1):
    """The first `labels` columns are text, and the rest figures."""
    lines = [head, ["---" if i < labels else "--:" for i in range(len(head))], *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def label_of(row):
    return row["contender"].replace("_foreach_copy_", "`_foreach_copy_`")


def is_ours(row):
    return row["contender"].startswith("weightcast")


def by_model(rows):
    return {model: list(group) for model, group in itertools.groupby(rows, lambda r: r["model"])}


def preamble(results):
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['cores']} {machine['architecture']} cores, load {machine['load']:.1f}, "
        f"{machine['free_bytes'] / 1e9:.1f} GB free; one copying thread a process; {versions}."
    )


def settings_table(results):
    rows = {row["contender"]: row for row in results["delivery"] + results["contention"]}
    lines = [
        [label_of(row), "yes" if row["can_tear"] else "no", results["settings"][label]]
        for label, row in rows.items()
    ]
    return table(["Contender", "Can tear", "Settings"], lines, labels=3)


def delivery_table(rows):
    head = ["Contender", "Actors", "Stall p50", "Stall p99", "Latency p50", "Latency p99"]
    keys = ["stall_p50_us", "stall_p99_us", "latency_p50_us", "latency_p99_us"]
    lines = [
        [
            label_of(row),
            row["actors"],
            *(duration(row[key]) for key in keys),
            f"{row['latency_over_ours']:.2f}" if row["latency_over_ours"] else "",
            megabytes(row["memory_bytes"]),
            row["samples"],
            f"{row['wrong']:,}",
        ]
        for row in rows
    ]
    return table([*head, "Over ours", "Memory, MB", "Rounds", "Wrong"], lines)


def summary_table(rows, title, text_of):
    """A line for each contender, at the fewest actors: short enough for a README."""
    models = by_model([row for row in rows if row["actors"] == rows[0]["actors"]])
    lines = [
        [label_of(cells[0]), *map(text_of, cells)] for cells in zip(*models.values(), strict=True)
    ]
    return table([f"{title}, actors: {rows[0]['actors']}", *models], lines)


def pulls_table(rows):
    def cells(times):
        if not times:
            return ["", "", ""]
        return [duration(times["copy_us"]), duration(times["window_us"]), f"{times['ratio']:.3f}"]

    head = ["Model", "Pull", "No copy", "Ratio", "Pull and forward pass", "No copy", "Ratio"]
    lines = [
        [
            row["model"],
            *cells(row["pull"]),
            *cells(row["with_forward"]),
            row["samples"],
            row["wrong"],
        ]
        for row in rows
    ]
    return table([*head, "Rounds", "Wrong"], lines)


def slots_cells(row):
    if not is_ours(row):
        return ["", "", ""]
    at_rest = f"{row['slots_at_rest']} ({megabytes(row['bytes_at_rest'])} MB)"
    return [f"{row['slot_wait_ns']:,} ns", row["slots"], at_rest]


def contention_table(rows):
    head = ["Model", "Contender", "Actors", "Stall p50", "Stall p99", "Slot wait", "Slots"]
    lines = [
        [
            row["model"],
            label_of(row),
            row["actors"],
            duration(row["stall_p50_us"]),
            duration(row["stall_p99_us"]),
            *slots_cells(row),
            *(f"{row[key]:,}" for key in ("samples", "checks", "wrong")),
        ]
        for row in rows
    ]
    return table([*head, "At rest", "Publishes", "Reads", "Wrong"], lines, labels=2)


def speed_verdict(rows, copies):
    rivals = [
        row
        for row in rows
        if row["copies"] == copies and row["latency_over_ours"]
        if not is_ours(row) and row["contender"] != LIMIT
    ]
    target = f"Publish plus pull beats every peer that {'copies' if copies else 'does not copy'}"
    if not rivals:
        return f"NOT MEASURED: {target}."
    rivals.sort(key=lambda row: row["latency_over_ours"])
    ahead = [row for row in rivals if row["latency_over_ours"] <= 1]
    named = "; ".join(
        f"{label_of(row)} {row['latency_over_ours']:.2f} ({row['model']} to {row['actors']})"
        for row in ahead or rivals[:1]
    )
    return (
        f"{'MISSED' if ahead else 'MET'}: {target}: {len(rivals) - len(ahead)} of {len(rivals)} "
        f"comparisons won. Time over ours {'where lost' if ahead else 'at the closest'}: {named}."
    )


def pull_verdicts(rows):
    def verdict(target, ratios, limit):
        if not ratios:
            return f"NOT MEASURED: {target}."
        named = ", ".join(f"{model} {ratio:.3f}" for model, ratio in ratios.items())
        return f"{'MET' if max(ratios.values()) <= limit else 'MISSED'}: {target}: {named}."

    pulls = {row["model"]: row["pull"]["ratio"] for row in rows}
    yield verdict("No pull is slower without a copy", pulls, 1)
    if "gpt2" in pulls:
        target = f"That of GPT-2 takes at most {WINDOW_SHARE} of the time"
        yield verdict(target, {"gpt2": pulls["gpt2"]}, WINDOW_SHARE)
    large = [row for row in rows if row["model"] in ("resnet50", "gpt2")]
    if large:
        ratios = {row["model"]: row["with_forward"]["ratio"] for row in large}
        yield verdict("With the first forward pass it is still faster", ratios, 1)


def contention_verdicts(rows):
    pairs = [
        (found["weightcast"], found["UniLab"])
        for group in by_model(rows).values()
        if {"weightcast", "UniLab"} <= (found := {row["contender"]: row for row in group}).keys()
    ]
    if not pairs:
        yield "NOT MEASURED: The learner's stall with pulling actors."
    for ours, theirs in pairs:
        where = f"{ours['model']} with {ours['actors']} pulling actors"
        wait, a, b = ours["slot_wait_ns"], ours["stall_p99_us"], theirs["stall_p99_us"]
        yield f"{'MISSED' if wait else 'MET'}: No wait for a slot, {where}: {wait:,} ns in all."
        yield (
            f"{'MET' if a < b else 'MISSED'}: Stall p99 below UniLab's, {where}: "
            f"{duration(a)} against {duration(b)}."
        )


def wrong_elements(results):
    """Those that nothing excuses. Only under contention does a contender get to tear."""
    whole = [row for row in results["contention"] if not row["can_tear"]]
    return sum(row["wrong"] for row in results["delivery"] + results["pulls"] + whole)


def verdicts(results):
    yield speed_verdict(results["delivery"], copies=True)
    yield speed_verdict(results["delivery"], copies=False)
    yield from pull_verdicts(results["pulls"])
    yield from contention_verdicts(results["contention"])
    wrong = wrong_elements(results)
    yield f"{'MISSED' if wrong else 'MET'}: No wrong element where none may be: {wrong:,}."


def markdown(results):
    parts = [preamble(results), settings_table(results)]
    if rows := results["delivery"]:
        parts.append(summary_table(rows, "Latency p50", lambda r: duration(r["latency_p50_us"])))
        parts.append(summary_table(rows, "MB at rest", lambda r: megabytes(r["memory_bytes"])))
    for model, rows in by_model(results["delivery"]).items():
        facts = results["models"][model]
        parts.append(f"### {model}: {facts['tensors']:,} tensors, {facts['bytes'] / 1e6:,.1f} MB")
        parts.append(delivery_table(rows))
    if results["pulls"]:
        parts += ["### A pull with and without a copy", pulls_table(results["pulls"])]
    if results["contention"]:
        parts += ["### Actors that never stop pulling", contention_table(results["contention"])]
    for title, lines in (("Left out", results["left_out"]), ("Targets", list(verdicts(results)))):
        if lines:
            parts += [f"### {title}", "\n".join(f"- {line}" for line in lines)]
    return "\n\n".join(parts) + "\n"


# The keys of a dot and of the end of its line, and their unit.
PANELS = {
    "publish to usable, ms": ("latency_p50_us", "latency_p99_us", 1e3),
    "learner's stall, ms": ("stall_p50_us", "stall_p99_us", 1e3),
    "memory at rest, MB": ("memory_bytes", "memory_bytes", 1e6),
}


def draw_panel(axes, rows, measure, labels, colours):
    """A dot at p50 and a line on to p99, for each contender and each count of actors."""
    *keys, unit = measure
    for place, (count, colour) in enumerate(colours.items()):
        cells = [row for row in rows if row["actors"] == count]
        shift = 0.25 * (place - (len(colours) - 1) / 2) * min(1, 3 / len(colours))
        heights = [labels.index(row["contender"]) + shift for row in cells]
        p50, p99 = ([row[key] / unit for row in cells] for key in keys)
        axes.hlines(heights, p50, p99, color=colour, linewidth=1)
        axes.plot(p50, heights, "o", color=colour, markersize=4, label=str(count))
    for height in {labels.index(row["contender"]) for row in rows if is_ours(row)}:
        axes.axhspan(height - 0.5, height + 0.5, color="0.92", zorder=0)
    axes.set_xscale("log")
    low, high = map(math.log10, axes.get_xlim())
    axes.set_xlim(10 ** math.floor(low), 10 ** math.ceil(high))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", labelsize=8)
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.grid(axis="x", color="0.85")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def plot(results, path):
    from matplotlib.figure import Figure

    rows = results["delivery"]
    models, labels = by_model(rows), list(dict.fromkeys(row["contender"] for row in rows))
    colours = {count: f"C{i}" for i, count in enumerate(sorted({row["actors"] for row in rows}))}
    figure = Figure((4 + 2.2 * len(models), 3 + 0.75 * len(labels)), layout="constrained")
    grid = figure.subplots(len(PANELS), len(models), sharey=True, squeeze=False)
    for column, (model, cells) in zip(grid.T, models.items(), strict=True):
        column[0].set_title(f"{model}, {results['models'][model]['bytes'] / 1e6:,.1f} MB")
        for axes, (name, measure) in zip(column, PANELS.items(), strict=True):
            draw_panel(axes, cells, measure, labels, colours)
            axes.set_xlabel(name)
    title = f"Actors, on {results['machine']['cores']} cores. Dots are p50; lines end at p99."
    handles = grid[0, 0].get_legend_handles_labels()
    figure.legend(*handles, title=title, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
