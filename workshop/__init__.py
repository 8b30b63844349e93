"""The two talks. See docs/writing-a-talk.md."""
