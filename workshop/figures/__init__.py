"""What the slides show. Each module runs a chapter's code, and asserts what its slides claim."""
