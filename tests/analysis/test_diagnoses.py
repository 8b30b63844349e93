"""The diagnoses of the labelled cases and of the chapters' broken loops."""

import ast
import functools
from pathlib import Path

import pytest

from backward_twice.analysis.chapters import LESSONS
from backward_twice.analysis.source.paths import last_name
from tests.support.cases import CASES, TESTS, folder_of
from tests.support.forking import diagnose
from tests.support.patches import agree, outcome_of, unknown_names
from tests.support.reports import MAX_LINES, contradicts_itself, report_in

TARGETS = {
    "detected": 1.0,
    "freeing line": 0.95,
    "culprit line": 0.9,
    "carrier name": 0.85,
    "fix in top 2": 0.8,
    "retain verdict not wrong": 1.0,
    "retain verdict warns": 0.65,
    "name without recording": 0.75,
    "neighbour kind": 0.8,
    "neighbour line": 0.6,
    "no false alarm": 1.0,
    "cause": 0.9,
}
# Each case must miss just what is listed here, and this list must leave every target met.
KNOWN_MISSES = {
    # The report says "unproven" where the label says that retaining does harm.
    "retain verdict warns": {
        "ddp_two_outputs",
        "gp_kernel_lengthscale",
        "graph_edge_attack",
        "hessian_from_old_logits",
        "lightning_adversarial_codec",
        "maml_inner_step",
        "memory_bank_rows",
        "penalty_without_create_graph",
        "pinn_rod_closure",
        "pinn_two_derivatives",
        "pose_buffer_view",
        "style_notebook_hooks",
    },
    # No variable holds the carrier: a function has returned, or a cache has it.
    "name without recording": {"lru_cached_bias", "worst_case_mask_loss"},
    "culprit line": {"style_notebook_hooks"},
    "cause": {
        "graph_embeddings_minibatches",
        "handwritten_batchnorm",
        "image_pool",
        "style_notebook_hooks",
    },
    # This goes by the name of the kind, so an edit that does the same under another name misses.
    "fix in top 2": {
        "ddp_two_outputs",
        "namedtuple_td_targets",
        "offline_twin_critics",
        "replay_buffer_actions",
    },
}
VERDICTS_IF_HARMLESS = {"retain_graph_is_right": ["needed"], "other": ["needed", "wasteful"]}


def is_at(place, file, lines):
    return bool(place) and Path(place["file"]).name == file and place["line"] in lines


def has_name(finding, case, count):
    given = {last_name(name) for name in finding.get("carried_by", [])[:count]}
    return bool(given & {last_name(name) for name in case["culprit_names"]})


def marks(case, found, guessed, is_fixed_quiet):
    """Each measure that applies to the case, and whether it is met."""
    file = case.get("culprit_file") or "broken.py"
    is_kind = found.get("kind") == case["symptom"]
    roles = ("created", "reused", "changed")
    is_line = any(is_at(found.get(role), file, case["culprit_lines"]) for role in roles)
    met = {"no false alarm": is_fixed_quiet, "cause": found.get("cause") == case["cause"]}
    if case["symptom"] != "second_backward":
        return met | {"neighbour kind": is_kind, "neighbour line": is_line}
    is_harmless = case["retain_graph_result"] == "same_result"
    verdict = found.get("retain_graph")
    true = VERDICTS_IF_HARMLESS.get(case["fix_kind"], ["wasteful"]) if is_harmless else ["harmful"]
    met |= {
        "detected": is_kind,
        "freeing line": is_at(found.get("freed"), "broken.py", [case["first_backward_line"]]),
        "culprit line": is_line,
        "carrier name": has_name(found, case, 1),
        "retain verdict not wrong": {verdict, guessed.get("retain_graph")} <= {"unproven", *true},
        "name without recording": has_name(guessed, case, 3),
    }
    if not is_harmless:
        met["retain verdict warns"] = verdict == "harmful"
    if case["fix_kind"] != "other":
        kinds = [fix["kind"] for fix in found.get("fixes", [])]
        met["fix in top 2"] = case["fix_kind"] in kinds[:2]
    return met


@functools.cache
def outcome_of_case(slug, *flags):
    return diagnose(*flags, "broken.py", folder=folder_of(slug))


def in_one_worker(slugs):
    """The tests of a case share its cached run only if one process has them all."""
    return [pytest.param(each, marks=pytest.mark.xdist_group(each)) for each in slugs]


def guess(slug):
    is_guessed = CASES[slug]["symptom"] == "second_backward"
    return outcome_of_case(slug, "--no-record").first if is_guessed else {}


@pytest.mark.slow
@pytest.mark.parametrize("slug", in_one_worker(CASES))
def test_case(slug):
    found, fixed = outcome_of_case(slug), diagnose(folder_of(slug) / "fixed.py")
    met = marks(CASES[slug], found.first, guess(slug), (fixed.code, fixed.findings) == (0, []))
    missed = {measure for measure, hit in met.items() if not hit}
    assert missed == {measure for measure, slugs in KNOWN_MISSES.items() if slug in slugs}, (
        found.err + fixed.err
    )
    assert "fault of" not in found.err + fixed.err


@pytest.mark.slow
@pytest.mark.parametrize("slug", in_one_worker(CASES))
def test_a_report_fits_one_screen_and_forbids_nothing_that_it_recommends(slug):
    report = report_in(outcome_of_case(slug).err)
    assert not contradicts_itself(report), report
    assert len(report.splitlines()) <= MAX_LINES, report


@pytest.mark.slow
@pytest.mark.parametrize(
    "slug", in_one_worker(each for each in CASES if CASES[each]["symptom"] == "second_backward")
)
def test_without_a_recording_there_is_no_cause_and_no_patch(slug):
    found = guess(slug)
    assert (found["cause"], found["other_causes"], found["question"]) == ("unknown", [], None)
    assert not any(each["patch"] for each in found["fixes"])


@pytest.mark.thorough
@pytest.mark.parametrize("slug", in_one_worker(CASES))
def test_git_takes_every_diff_and_the_result_has_no_unknown_name(slug):
    patches = [each["patch"] for each in outcome_of_case(slug).first["fixes"] if each["patch"]]
    assert unknown_names(folder_of(slug), patches) == []


@pytest.mark.parametrize(
    "slug",
    [
        "actor_critic_advantage",
        "class_centres",
        "decoder_kv_training",
        "gan_n_to_m_steps",
        "graph_edge_attack",
        "lru_cached_bias",
        "lstm_tuple_state",
        "previous_frame_features",
        "reinforce_log_probs",
        "replay_buffer_actions",
        "rnn_sine_windows",
        "robot_arm_jacobian",
    ],
)
def test_the_first_diff_gives_the_fixed_programs_results(slug):
    folder = folder_of(slug)
    patch = outcome_of_case(slug).first["fixes"][0]["patch"]
    assert agree(outcome_of(folder, "broken.py", patch), outcome_of(folder, "fixed.py")), patch


def test_only_an_answer_that_warns_cuts_the_generator_from_its_own_loss():
    folder, found = folder_of("gan_n_to_m_steps"), outcome_of_case("gan_n_to_m_steps").first
    trained = len(outcome_of(folder, "fixed.py").moved)
    harmless = [each for each in found["fixes"] if each["patch"] and not each["check"]["harm"]]
    assert harmless
    for each in harmless:
        assert len(outcome_of(folder, "broken.py", each["patch"]).moved) == trained, each["patch"]


@pytest.mark.parametrize("measure", TARGETS)
def test_the_known_misses_leave_the_target_met(measure):
    asked = {slug for slug, case in CASES.items() if measure in marks(case, {}, {}, True)}
    missed = KNOWN_MISSES.get(measure, set())
    assert missed <= asked
    assert len(asked - missed) >= TARGETS[measure] * len(asked) > 0


def test_every_labelled_cause_has_a_lesson():
    assert {case["cause"] for case in CASES.values()} <= LESSONS.keys()


def chapter_loop(number):
    """A chapter's imports, constants and definitions, up to its broken loop."""
    (source,) = (TESTS.parent / "notebooks" / "src").glob(f"{number}-*.py")
    kept = []
    for node in ast.parse(source.read_text(encoding="utf-8")).body:
        if isinstance(
            node, (ast.Import, ast.ImportFrom, ast.Assign, ast.FunctionDef, ast.ClassDef)
        ):
            kept.append(ast.unparse(node))
        if getattr(node, "name", None) == "broken":
            return "\n".join([*kept, "broken(**setup())\n"])
    raise AssertionError(f"chapter {number} defines no `broken`")


# Chapter 4's mistake spans several cells, and its data is slow to load.
FEATURES_WITH_A_GRAPH = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def train(classifier, optimizer, loader):
    for batch, targets in loader:
        loss = F.cross_entropy(classifier(batch), targets)
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()

images, labels = torch.randn(16, 6), torch.arange(16) % 2
encoder, decoder = nn.Sequential(nn.Linear(6, 3), nn.Tanh()), nn.Linear(3, 6)
adam = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 0.01)
for _ in range(3):
    features = encoder(images)
    adam.zero_grad()
    F.mse_loss(decoder(features), images).backward()
    adam.step()
loader = DataLoader(TensorDataset(features, labels), batch_size=4)
classifier = nn.Linear(3, 2)
optimizer = torch.optim.SGD(classifier.parameters(), lr=0.5)
train(classifier, optimizer, loader)
"""


@pytest.mark.parametrize(
    ("number", "cause", "name", "fix"),
    [
        ("03", "carried_state", "output", "detach_carried_state"),
        ("04", "constant_with_graph", "features", "no_grad_or_detach_constant"),
        ("05", "shared_between_losses", "embeddings", "detach_for_other_model"),
        ("06", "shared_between_steps", "encoding", "cut_and_resume"),
        ("07", "optimized_non_leaf", "embeddings", "no_grad_or_detach_constant"),
    ],
)
def test_a_chapters_loop_gets_that_chapters_fix(tmp_path, number, cause, name, fix):
    script = tmp_path / "loop.py"
    script.write_text(FEATURES_WITH_A_GRAPH if number == "04" else chapter_loop(number), "utf-8")
    outcome = diagnose(script)
    found = outcome.first
    got = found["cause"], found["carried_by"][0], found["fixes"][0]["kind"]
    assert got == (cause, name, fix), outcome.err
    assert LESSONS[cause].chapter.startswith(number)
    guessed = diagnose("--no-record", script).first
    assert (guessed["cause"], name in guessed["carried_by"][:3]) == ("unknown", True)
