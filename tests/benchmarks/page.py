"""Keeps docs/benchmarks.md up to date. The plot is drawn from the page's own tables."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
PLOTTED = {
    "large-samples": "Large samples",
    "resnet": "ResNet-18",
    "minilm": "MiniLM-L6 retrieval",
    "memory": "Spare memory",
}
WRONG = 0.05  # In float32, flipped ReLUs move two correct gradients up to about 1e-2 apart.
MARKERS = "osD^vP<>"


def block(job, text):
    match = re.search(rf"<!-- {job} -->\n(.*?)<!-- end -->", text, re.DOTALL)
    if match is None:
        raise ValueError(f"The page has no place for the table. Add <!-- {job} --> <!-- end -->.")
    return match


def write(job, result, page=PAGE):
    text = page.read_text(encoding="utf-8")
    start, stop = block(job, text).span(1)
    text = f"{text[:start]}\n{result}\n\n{text[stop:]}"
    page.write_text(text, encoding="utf-8")
    if job in PLOTTED:
        plot(text).savefig(page.with_suffix(".png"), dpi=110)


def points(table):
    """(name, MiB, seconds, gradient error) of each method that gave a gradient."""
    for line in re.findall(r"^\| (.*) \|$", table, re.MULTILINE)[1:]:
        name, time, _, peak, error = line.split(" | ")
        if error:
            yield name.replace("`", ""), float(peak), float(time.split()[0]) / 1e3, float(error)


def plot(text):
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    figure.suptitle("One step: lower left is better. Hollow markers give the wrong gradient.")
    for axes, (job, title) in zip(figure.subplots(2, 2).flat, PLOTTED.items(), strict=True):
        found = list(points(block(job, text)[1]))
        for index, (name, peak, seconds, error) in enumerate(found):
            is_ours = name.startswith("gradcache")
            colour = "tab:red" if is_ours else "tab:blue"
            style = {"color": colour, "mfc": "none" if error > WRONG else colour, "alpha": 0.8}
            marker = MARKERS[index % len(MARKERS)]
            axes.plot(peak, seconds, marker, label=name, ms=8, zorder=2 + is_ours, **style)
        axes.set(title=title, xlabel="Peak memory (MiB)", ylabel="Time (s)")
        if found:
            _, peaks, times, _ = zip(*found, strict=True)
            axes.set(xscale="log", xlim=(min(peaks) / 1.5, max(peaks) * 1.5))
            axes.set_ylim(0, max(times) * (1.25 + 0.1 * len(found)))  # Room for the legend.
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.legend(fontsize=8, loc="upper right", facecolor="0.93", edgecolor="0.6")
        axes.spines[["top", "right"]].set_visible(False)
    return figure
