"""The pictures in docs/images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

BLUE, GREY, ORANGE, GREEN = "#1f6fb2", "#a9b0b8", "#e08a1e", "#3d9a63"


def figure(size: tuple[float, float], *grid: int, **sharing: bool) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # only those who draw need it

    whole = Figure(figsize=size, dpi=130, layout="constrained")
    panels = whole.subplots(*grid, squeeze=False, **sharing).flatten()
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return whole, panels


def tenants(costs: Mapping[str, Sequence[float]], path: Path) -> None:
    """A stacked bar for each second, with the cost that each tenant was admitted in it."""
    whole, [panel] = figure((10, 3.8))
    below = [0.0] * len(next(iter(costs.values())))
    for (label, series), colour in zip(costs.items(), (BLUE, ORANGE, GREEN), strict=True):
        middles = [second + 0.5 for second in range(len(series))]
        bars = panel.bar(middles, series, 0.94, below, color=colour, label=label)
        figures = [f"{cost:.0f}" if cost >= 10 else "" for cost in series]
        panel.bar_label(bars, figures, label_type="center", color="white", size=9)
        below = [sum(pair) for pair in zip(below, series, strict=True)]
    panel.set(xlabel="seconds", ylabel="cost admitted in each second", xlim=(0, len(below)))
    whole.legend(loc="outside lower center", ncols=len(costs), frameon=False, fontsize=9)
    whole.savefig(path)
