"""Fits a drawing to a phone, so that the node which raises is in view without scrolling."""

from __future__ import annotations

PHONE = 330  # pixels that a figure can count on, on a screen of 390
USUAL_SCALE, WHOLE_SCALE, SMALLEST_SCALE = 0.8, 0.68, 0.6


def fitted(width: float, raiser: tuple[float, float] | None) -> str:
    """The attributes of a drawing's `<svg>`. `raiser` has that node's left and right edge.

    A drawing shrinks a little, and then scrolls. It starts from the side that is nearer that node.
    """
    scale, side = USUAL_SCALE, ""
    if width * WHOLE_SCALE <= PHONE:
        scale = min(scale, PHONE / width)
    elif raiser:
        from_left, from_right = raiser[1], width - raiser[0]
        scale = max(min(scale, PHONE / min(from_left, from_right)), SMALLEST_SCALE)
        side = ' data-start="right"' * (from_right < from_left)
    return f'style="min-width:{width * scale:.0f}px"{side}'
