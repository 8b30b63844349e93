"""Programs on which a plausible patch is wrong. Each patch is judged by what it then trains."""

import re
import shutil

import pytest

from tests.fixing.programs import write
from tests.support.cases import TESTS, copy_of, folder_of
from tests.support.forking import diagnose, fix
from tests.support.patches import added_lines, agree, edited, edited_outcome, outcome_of

pytestmark = pytest.mark.slow

MOVES = TESTS / "cases" / "moves"
STEP = "    opt.step()\n"
# The replacements that make each program right.
RIGHT = {
    "gan_shared_score": {
        "d_fake = netD(fake)": "d_fake = netD(fake.detach())",
        "    loss_g = bce(d_fake, ones)\n": "",
        "    loss_g.backward()": "    bce(netD(fake), ones).backward()",
    },
    "gan_detached_score": {"D(real) - score": "D(real) - D(fake)"},
    "learned_initial_state": {STEP: f"{STEP}        h = h.detach()\n"},
    "unfrozen_later": {"head(feats)": "head(backbone(x))"},
    "updated_once_an_epoch": {"/ temp": "/ log_t.exp()"},
    "lazy_cache_under_trainer": {"if self._label_emb is None:": "if True:"},
    "state_raises_inplace": {STEP: f"{STEP}    memory = memory.detach()\n"},
    "object_may_be_none": {"(self.rows, rows)": "(self.rows.detach(), rows)"},
    "many_stateful_modules": {"0.5 * self.state": "0.5 * self.state.detach()"},
    "long_dict_key": {"3), s[K])": "3), s[K].detach())"},
    "step_of_a_simulator": {"loss.backward()": "loss.backward(retain_graph=True)"},
    "late_crash": {"0.9 * centre": "0.9 * centre.detach()"},
    "branch_for_each_optimizer": {
        "return self.judge(self.made)": "return self.judge(self.made.detach())"
    },
    "features_read_later": {
        "in DataLoader(dataset, batch_size=4):": "in DataLoader(TensorDataset(images, labels), 4):",
        "head(inputs)": "head(encoder(inputs))",
    },
    "queue_of_batches": {"queue.push(codes,": "queue.push(codes.detach(),"},
}
ARGUMENTS = {"object_may_be_none": ["--replay"], "late_crash": ["0"]}


class Program:
    """A copy of one program in a folder of its own."""

    def __init__(self, name, folder):
        self.name, self.folder, self.arguments = name, folder, ARGUMENTS.get(name, [])
        self.script = shutil.copy(MOVES / f"{name}.py", folder / f"{name}.py")

    def report(self, command=diagnose, *options):
        return command(*options, self.script.name, *self.arguments, folder=self.folder)

    def outcome(self, patch):
        return outcome_of(self.folder, self.script.name, patch, self.arguments)

    def is_right(self, patch):
        assert patch, "there is no diff"
        got, wanted = (
            self.outcome(patch),
            edited_outcome(self.script, RIGHT[self.name], self.arguments),
        )
        if self.name == "lazy_cache_under_trainer":
            wanted.numbers = []  # it prints timings
        return agree(got, wanted)


def patches(outcome):
    return [each["patch"] for each in outcome.first["fixes"] if each["patch"]]


def first_patch(outcome):
    return outcome.first["fixes"][0]["patch"]


def test_every_program_has_its_right_version():
    assert {each.stem for each in MOVES.glob("*.py")} == RIGHT.keys()


@pytest.mark.parametrize(
    "name", ["gan_shared_score", "gan_detached_score", "learned_initial_state", "long_dict_key"]
)
def test_the_first_answer_trains_as_the_right_program_does(name, tmp_path):
    program = Program(name, tmp_path)
    outcome = program.report()
    assert program.is_right(first_patch(outcome)), outcome.err


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [each for each in RIGHT if each not in ("unfrozen_later", "features_read_later")]
)
def test_the_right_answer_is_still_first_after_the_checks(name, tmp_path):
    program = Program(name, tmp_path)
    outcome = program.report(fix)
    assert outcome.passed, outcome.err
    assert program.is_right(outcome.passed[0]["patch"]), outcome.err


def test_a_branch_that_returns_is_no_cache_and_stays(tmp_path):
    outcome = Program("branch_for_each_optimizer", tmp_path).report()
    assert patches(outcome), outcome.err
    assert not any(re.search(r"^-.*if turn", each, re.MULTILINE) for each in patches(outcome))


def test_what_is_updated_once_an_epoch_is_built_again(tmp_path):
    program = Program("updated_once_an_epoch", tmp_path)
    outcome = program.report()
    assert program.is_right(first_patch(outcome)), outcome.err
    cuts = [each for each in outcome.first["fixes"] if each["gradient"] == "stopped"]
    assert all("`log_t`" in " ".join(each["check"]["harm"]) for each in cuts)


def test_a_cut_of_what_may_be_unfrozen_later_is_a_question_and_is_not_written(tmp_path):
    program = Program("unfrozen_later", tmp_path)
    outcome = program.report(fix, "--write")
    assert (outcome.code, bool(outcome.first["question"])) == (1, True), outcome.err
    assert program.script.read_bytes() == (MOVES / program.script.name).read_bytes()
    assert any(program.is_right(each["patch"]) for each in outcome.passed[:2]), outcome.err


def test_a_cache_under_a_trainer_is_built_again_and_has_the_readers_names(tmp_path):
    pytest.importorskip("transformers")
    program = Program("lazy_cache_under_trainer", tmp_path)
    outcome = program.report()
    assert outcome.first["carried_by"][0].endswith("_label_emb")
    assert "_models" not in str(outcome.first)
    assert program.is_right(first_patch(outcome)), outcome.err


def test_a_state_that_raises_the_in_place_error_is_named_and_detached(tmp_path):
    program = Program("state_raises_inplace", tmp_path)
    outcome = program.report()
    assert (outcome.first["kind"], outcome.first["carried_by"][0]) == ("inplace_version", "memory")
    assert "reorder_step" not in [each["kind"] for each in outcome.first["fixes"]]
    assert any(program.is_right(each) for each in patches(outcome)[:2]), outcome.err


def test_a_patch_of_an_object_that_may_be_none_runs_without_it(tmp_path):
    program = Program("object_may_be_none", tmp_path)
    outcome = program.report()
    assert program.is_right(first_patch(outcome)), outcome.err
    for each in patches(outcome):
        assert outcome_of(tmp_path, program.script.name, each), each


def test_two_hundred_stateful_modules_get_one_edit(tmp_path):
    program = Program("many_stateful_modules", tmp_path)
    outcome = program.report()
    assert program.is_right(first_patch(outcome)), outcome.err
    assert len(added_lines(first_patch(outcome))) <= 3


def test_the_step_of_a_simulator_is_no_optimizers(tmp_path):
    program = Program("step_of_a_simulator", tmp_path)
    before = program.report()
    assert program.is_right(first_patch(before)), before.err
    renaming = {"def step": "def tick", "sim.step": "sim.tick"}
    write(tmp_path, edited(program.script.read_text(), renaming), program.script.name)
    renamed = [each.replace("sim.step", "sim.tick") for each in patches(before)]
    assert patches(program.report()) == renamed


def test_a_late_crash_takes_one_run_for_each_patch(tmp_path):
    outcome = Program("late_crash", tmp_path).report(fix)
    assert outcome.passed, outcome.err
    assert outcome.err.count("  Run ") <= min(4, 1 + len(patches(outcome))), outcome.err


def trains_as_fixed(slug, patch):
    folder = folder_of(slug)
    assert patch, "there is no diff"
    return agree(outcome_of(folder, "broken.py", patch), outcome_of(folder, "fixed.py"))


@pytest.mark.parametrize(
    "slug",
    [
        "patches/spiking_own_loop",
        "patches/warp_then_rescale",
        "patches/paired_critic_penalty",
        "patches/flow_on_codes",
        "style_targets",
    ],
)
def test_the_first_patch_is_the_authors_and_no_false_warning_comes_with_it(slug, tmp_path):
    outcome = fix("broken.py", folder=copy_of(slug, tmp_path))
    assert outcome.passed, outcome.err
    first = outcome.passed[0]
    assert trains_as_fixed(slug, first["patch"]), outcome.err
    assert (first["check"]["harm"], first["check"]["stops_training"]) == ([], False)
    assert not any("retain_graph" in line for line in added_lines(first["patch"]))


def test_no_patch_draws_a_new_random_target():
    outcome = diagnose("broken.py", folder=folder_of("style_targets"))
    assert patches(outcome)
    for each in patches(outcome):
        assert not any(line.startswith("+ ") and "rand" in line for line in each.splitlines()), each


def test_a_table_that_no_optimizer_holds_is_said_not_to_train():
    outcome = diagnose("broken.py", folder=folder_of("patches/functional_position_table"))
    assert outcome.first["question"], outcome.err
    assert re.search("never train|no optimizer", " ".join(outcome.err.lower().split())), outcome.err
    assert "nothing stops training" not in outcome.err


def test_a_cache_in_a_closure_is_named_and_gets_a_patch():
    slug = "patches/pinn_cached_start"
    outcome = diagnose("broken.py", folder=folder_of(slug))
    assert "seen" in outcome.first["carried_by"][0]
    assert any(trains_as_fixed(slug, each) for each in patches(outcome)[:2]), outcome.err


def test_the_detach_that_is_the_method_of_a_minimax_is_left_alone():
    folder = folder_of("patches/minimax_two_steps")
    assert diagnose("fixed.py", folder=folder).findings == []
    outcome = diagnose("broken.py", folder=folder)
    assert [each["kind"] for each in outcome.findings] == ["inplace_version"], outcome.err
    for patch in patches(outcome):
        counts = [
            sum(line.count("detach()") for line in patch.splitlines() if line[:1] == sign)
            for sign in "-+"
        ]
        assert counts[0] <= counts[1], patch


def test_a_model_moves_behind_the_loader_only_if_nothing_else_reads_its_features(tmp_path):
    program = Program("features_read_later", tmp_path)
    assert not any("encoder(inputs)" in each for each in patches(program.report()))
    text = program.script.read_text()
    program.script.write_text(text[: text.index("print(")])
    assert program.is_right(first_patch(program.report()))
