"""The README's chart."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.workloads import JOBS

# Two to a row. Those that were not run are left out.
_SHOWN = "original", "256", "large", "raw", "original-virtex", "original-slip"


def _colour(tool: str) -> str:
    if tool.startswith("captiondb"):
        return "#1f6feb" if tool.endswith(" Loader") else "#79aef7"
    return "#b4bcc6"


def draw(results: dict[str, dict[str, list[float]]], path: Path) -> None:
    results = {title: results[title] for job in _SHOWN if (title := JOBS[job].title) in results}
    figure = Figure(figsize=(10, 2.7 * -(-len(results) // 2)), layout="constrained")
    figure.suptitle("Images per second: 224 px, batch 64, 2 workers")
    for number, (title, speeds) in enumerate(results.items(), 1):
        medians = {tool: statistics.median(values) for tool, values in speeds.items()}
        tools = sorted(medians, key=medians.__getitem__)
        axes = figure.add_subplot(-(-len(results) // 2), 2, number)
        bars = axes.barh(tools, [medians[tool] for tool in tools], color=list(map(_colour, tools)))
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(title.replace(": ", "\n"), loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.14)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=130)
