"""Chapter 02's running total."""

from backward_twice import lessons
from tools.workshop import showing
from tools.workshop.running import ChapterCode

chapter = ChapterCode("02")
loop = showing.code(chapter.retain_total)
_own_loss = lessons.patched(chapter.retain_total, chapter.diff("backward-on-the-loss"))
_wrong, _right = (
    [round(each) for each in chapter.times_counted(loop)]
    for loop in (chapter.retain_total, _own_loss)
)
assert (_wrong, _right) == ([3, 2, 1], [1, 1, 1])
counts = showing.table(["Batch", *"123"], [["Times in `.grad`", *_wrong]])
fix = showing.edit(chapter.retain_total, _own_loss)
right_counts = showing.table(["Batch", *"123"], [["Times in `.grad`", *_right]])
