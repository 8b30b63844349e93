"""Changes the objects of a running notebook, which happens only when its reader asks for it."""
