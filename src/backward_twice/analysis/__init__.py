"""Draws conclusions from captured data. Nothing here touches torch."""
