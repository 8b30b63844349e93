"""The command line on the archive's `train.py`."""

from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.exercises import script

_printed = lessons.terminal("backward-twice fix train.py", {"train.py": script()})
assert _printed.exit_code == 0
answers = showing.output(showing.passage(_printed, "1. Compute", "Do not use"))
