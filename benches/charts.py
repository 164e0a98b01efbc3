"""The charts in the README and the docs."""

from pathlib import Path
from typing import Any

import matplotlib

matplotlib.use("svg")
import matplotlib.pyplot as plt

OURS, THEIRS = "#1f6feb", "#9aa4b2"
plt.rcParams.update(
    {"svg.fonttype": "none", "svg.hashsalt": "shardline", "font.family": "sans-serif", "font.size": 9}
)


def bars(axes: Any, title: str, values: dict[str, float], ours: list[bool], unit: str = "") -> None:
    drawn = axes.barh(list(values), list(values.values()), color=[OURS if it else THEIRS for it in ours])
    axes.bar_label(drawn, [f"{value:,.0f}{unit}" for value in values.values()], padding=3)
    axes.set(xticks=[], xlim=(0, 1.35 * max(values.values())))
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def save(figure: Any, path: Path) -> None:
    figure.savefig(path, metadata={"Date": None, "Creator": None}, facecolor="white")


def draw_peers(results: dict[str, dict[str, Any]], path: Path) -> None:
    shown = list(results.items())[:3]
    figure, panels = plt.subplots(
        1, len(shown), figsize=(3.7 * len(shown), 2.8), layout="constrained", squeeze=False
    )
    for axes, (title, rows) in zip(panels[0], shown, strict=True):
        speeds = sorted(
            ((name, row["samples_per_s"]) for name, row in rows.items() if "," not in name),
            key=lambda it: -it[1],
        )
        bars(axes, title, dict(speeds), [name == "Shardline" for name, _ in speeds])
    figure.supxlabel("Samples a second, shuffled, from the page cache", fontsize=9)
    save(figure, path)
