"""Chapter 13's project, and its two edits."""

from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.running import ChapterExercise

_edits = ChapterExercise.find("13-river").defined("edits")
_before, _after = lessons.project_files(), lessons.project_files(_edits)


def _edit(file: str, start: str, end: str) -> str:
    return showing.edit(*(showing.passage(each[file], start, end) for each in (_before, _after)))


first_edit = _edit("model.py", "    @", "def forward")
second_edit = _edit("trainer.py", "meter = Meter()", "@torch.no_grad")
