"""Derives notebooks, Colab copies and workshop material from the chapters."""
