"""Chapter 03's longer windows, and what a model learns with each."""

from typing import Any

from tools.workshop import showing
from workshop.figures.state import chapter

loop = showing.code(chapter.in_windows, "len(losses) == window", "detach")
width = chapter.Recaller().cell.hidden_size
length, delay = chapter.LENGTH, chapter.DELAY
_accuracy = {window: chapter.recall_accuracy(window) for window in (1, 12, 24)}
assert _accuracy[1][-10:].mean() < 0.75
assert min(_accuracy[12][-10:].mean(), _accuracy[24][-10:].mean()) > 0.95


def _draw(axes: Any) -> None:
    for window, curve in _accuracy.items():
        axes.plot(curve, label=f"window = {window}")
    axes.set(xlabel="batch", ylabel="share of right answers")
    axes.legend(loc="center right", bbox_to_anchor=(1, 0.62))


learning = showing.chart("Windows of 12 and 24 learn the task. A window of 1 does not.", _draw)
