"""The talks' sources: their clocks, their exercises, and what a teacher's mistake gets."""

import shutil

import pytest

from backward_twice import lessons
from tools.workshop import slides, talks
from tools.workshop.running import ChapterExercise
from tools.workshop.talks import TalkError, all_talks, read_talk

both_talks = pytest.mark.parametrize("talk", all_talks(), ids=lambda talk: talk.name)


def test_the_talks_have_their_length():
    assert [each.minutes for each in all_talks()] == [90, 240]
    assert len(read_talk("90-minutes").slides) <= 35


@both_talks
def test_a_tenth_is_free_and_learners_work_for_two_fifths(talk):
    assert sum(each.minutes for each in talk.slides) + talk.free_minutes == talk.minutes
    assert 0.1 <= talk.free_minutes / talk.minutes < 0.12
    assert talk.working_minutes >= 0.4 * talk.minutes
    assert sum(each.minutes for each in talk.slides if each.drop) >= 5


@both_talks
def test_every_slide_has_notes_and_every_exercise_is_discussed(talk):
    for number, slide in enumerate(talk.slides):
        assert slide.notes, slide.heading
        if slide.kind == "vote":
            assert slide.minutes >= 2 and "\n. . .\n" in slide.body, slide.heading
        after = talk.slides[number + 1 :][: len(slide.exercises)]
        assert [each.kind for each in after] == ["answer"] * len(slide.exercises)


@pytest.mark.parametrize(
    ("exercise", "is_solved", "diff", "said"),
    [
        (
            "01-two-losses",
            False,
            "-F.mse_loss(outputs, targets).backward()\n"
            "+F.mse_loss(outputs, targets).backward(retain_graph=True)",
            "The gradients are right, but",
        ),
        (
            "02-stale-scale",
            True,
            "-scale = log_scale.exp()\n+scale = log_scale.exp().detach()",
            "does not train `log_scale`",
        ),
        (
            "03-lstm-state",
            False,
            "-state = (state[0].detach(), state[1])\n+state = None",
            "Not yet. It runs",
        ),
        (
            "04-half-trained",
            True,
            "-with torch.no_grad():\n-    features = backbone(images)\n"
            "+features = backbone(images).detach()",
            "Solved",
        ),
        (
            "06-two-outputs",
            True,
            "-torch.autograd.backward(outputs, [scale.grad, shift.grad])\n"
            "+outputs[0].backward(scale.grad)\n+outputs[1].backward(shift.grad)",
            "an earlier backward has freed",
        ),
    ],
)
def test_the_checks_answer_other_attempts_as_the_notes_say(exercise, is_solved, diff, said):
    name = "fine_tune" if exercise.startswith("04") else "train"
    attempt = lessons.patched(ChapterExercise.find(exercise).defined(name, is_solved), diff)
    assert said in str(lessons.check(exercise, attempt))


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes a copy of the sources, and reads the talk."""
    for name in talks.DECKS:
        shutil.copy(talks.SOURCES / f"{name}.md", tmp_path)
    monkeypatch.setattr(talks, "SOURCES", tmp_path)

    def change(old, new, name="90-minutes"):
        path = tmp_path / f"{name}.md"
        text = path.read_text(encoding="utf-8")
        assert old in text
        path.write_bytes(text.replace(old, new, 1).encode())
        return read_talk(name)

    return change


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("minutes: 2\n", "", "“Check that your notebooks run” must start with `minutes:`"),
        ("minutes: 2\n", "minutes: two\n", "Write a number"),
        ("drop: true", "skip: true", "Other settings: `drop:`"),
        ("kind: title", "kind: cover", "unknown kind"),
        ("- [x]", "- [ ]", "needs one `[x]`"),
        ("minutes: 8", "minutes: 80", "take 153 of 90 minutes"),
        ("exercises: [02-stale-scale]", "exercises: 02-stale-scale", "in brackets"),
    ],
)
def test_a_mistake_in_the_source_is_named(edit, old, new, said):
    with pytest.raises(TalkError) as caught:
        edit(old, new)
    assert said in str(caught.value)


def test_a_part_that_the_other_talk_lacks_is_named(edit):
    with pytest.raises(TalkError, match="no slides in a part named “What trains which”"):
        edit("# What trains what", "# What trains which", "half-day")


@pytest.mark.parametrize(
    ("figure", "said"),
    [("absent.loop", "figures/absent.py"), ("book.loop", "no `loop`"), ("starter: 99-x", "'99-x'")],
)
def test_a_figure_that_does_not_exist_is_named(edit, figure, said):
    with pytest.raises(TalkError, match=said):
        slides.deck(edit("frees.whole_error", figure))


def test_a_comment_in_a_listing_is_no_heading_and_windows_may_save_the_file(edit):
    before = read_talk("90-minutes")
    edit("$ jupyter", "# first\n## then\n$ jupyter")
    path = talks.SOURCES / "90-minutes.md"
    path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert read_talk("90-minutes").starts == before.starts
