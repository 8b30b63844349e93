"""Repairs in a running notebook: the cell to run next, and what its first steps showed."""
