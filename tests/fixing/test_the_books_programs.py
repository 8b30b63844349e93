"""`fix` must offer the book's own fix for each broken program that the book prints.

Two fixes are the same if the programs end with the same values. Their text does not matter.
"""

import ast
import symtable
from dataclasses import dataclass

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from backward_twice.lessons.patching import apply_diff
from tests.support.forking import fix
from tests.support.patches import patched_copy
from tools.book import advice, first_page
from tools.book.chapters import all_chapters, tags_of

pytestmark = pytest.mark.slow
CHAPTERS = {chapter.number: chapter for chapter in all_chapters()}


@dataclass(frozen=True)
class Loop:
    """A broken loop of a chapter. The definitions that `call` needs are taken from the chapter."""

    call: str
    fix: (
        str  # the name of one of the chapter's diffs, or a diff where the chapter prints whole code
    )
    result: str = "[]"  # what to compare, besides the parameters that an optimizer has stepped


def seen_by(model, call):
    """For a loop that has no optimizer: notes each input that it gives to a model."""
    return (
        f"things, seen = {call}, []\n"
        f"things[{model!r}].register_forward_pre_hook(lambda _, given: seen.append(given[-1].tolist()))\n"
    )


WEIGHT = (
    "weight = torch.tensor(3.0, requires_grad=True)\ninputs, target = torch.tensor([2.0, 1.0])\n"
)
FEEDBACK = "feedback = random(3, 3)\nfeedback /= 2 * feedback.norm()\n"
AUTOENCODER = next(
    cell.source for cell in CHAPTERS["04"].source.cells if cell.source.startswith("encoder = ")
)
LOOPS = {
    "01-penalty": Loop(
        WEIGHT + "two_losses()",
        "-loss.backward()\n ...\n-penalty.backward()\n+(loss + penalty).backward()",
        "[weight.grad]",
    ),
    "02-clipped-penalty": Loop("clip_the_penalty(**setup())", "retain-on-the-first"),
    "03-thread": Loop("broken(**setup())", "detach-the-output"),
    "04-thread": Loop(
        f"{AUTOENCODER}\nbroken(nn.Linear(8, 10), features, labels, 1)", "short-answer"
    ),
    "04-fresh-features": Loop(
        "tiny_loop(**{k: v for k, v in tiny().items() if k != 'decoder'})",
        "-features = encoder(images)\n+with torch.no_grad():\n+    features = encoder(images)",
    ),
    "04-teacher": Loop(
        "teacher, student = nn.Linear(64, 10), nn.Linear(64, 10)\n"
        "distill(teacher, student, torch.optim.SGD(student.parameters(), lr=0.5), images[:256])",
        "teacher-under-no-grad",
    ),
    "05-opening": Loop("broken_gan(**setup_gan())", "fix-the-gan"),
    "05-thread": Loop("broken(**setup(iterations=4))", "detach"),
    "06-thread": Loop("broken(**setup(queries_each=4))", "cut-and-resume"),
    "07-thread": Loop(
        seen_by("generator", "setup(iterations=4)") + "broken(**things)", "the-fix", "seen"
    ),
    # The half of that diff which is about the error. The chapter calls it "make a leaf".
    "07-thread-leaf": Loop(
        seen_by("generator", "setup(iterations=4)") + "broken(**things)",
        "-embeddings = encoder(prompt)\n+embeddings = encoder(prompt).detach().requires_grad_()\n"
        " ...\n-embeddings = embeddings - RATE * embeddings.grad\n"
        "+with torch.no_grad():\n+    embeddings -= RATE * embeddings.grad\n+embeddings.grad = None",
        "seen",
    ),
    "08-derived-once": Loop("train_scale(**setup_scale())", "derive-in-the-loop"),
    "08-derived-in-init": Loop(
        "module = Scaled()\nfor iteration in range(2):\n"
        "    loss = module(torch.ones(2)).sum()\n    loss.backward()",
        "derive-in-forward",
        "[module.log_scale.grad]",
    ),
    "08-cache": Loop("train_positions(**setup_positions())", "clear-the-cache"),
    "08-moving-average": Loop("train_centered(**setup())", "detach-the-average"),
    "08-queue": Loop("train_with_queue(**setup_queue())", "detach-the-queue"),
    "08-advantages": Loop("train_agent(**setup_agent())", "advantages-without-a-graph"),
    "08-running-total": Loop("train_on_totals(**setup())", "reset-the-total"),
    "08-closure": Loop("fit(**setup_lbfgs())", "forward-in-the-closure"),
    "08-hook": Loop("train_with_hook(**setup())", "empty-the-list"),
    "08-helper": Loop("train_with_helper(**setup())", "remove-one-call"),
    "09-jacobian": Loop(
        "layer = nn.Sequential(nn.Linear(4, 3), nn.Tanh())\n"
        "found = jacobian_of(layer, random(4).requires_grad_())",
        "retain-until-the-last-row",
        "[found]",
    ),
    "09-penalty": Loop("train_critic(**setup_critic())", "create-a-graph-for-the-slopes"),
    "09-logging": Loop("found = train_and_log(**setup_logging())", "read-the-grad", "[found]"),
    "09-spring": Loop(
        "network, times = setup_spring()\nspring_loss(network, times).backward()",
        "create-a-graph-for-each-derivative",
        "[each.grad for each in network.parameters()]",
    ),
    "09-scaled-times": Loop("train_derivative(**setup_derivative())", "scale-first"),
    "09-maml": Loop(
        "weights = random(3).requires_grad_()\n"
        "maml_loss(weights, (random(6, 3), random(6)), (random(6, 3), random(6))).backward()",
        "differentiate-through-the-step",
        "[weights.grad]",
    ),
    "09-equilibrium": Loop(
        FEEDBACK + "point = random(3).requires_grad_()\nEquilibrium.apply(point).sum().backward()",
        "retain-inside",
        "[point.grad]",
    ),
    "09-stored-graph": Loop(
        "found = two_rows(StoredTanh, random(2).requires_grad_())",
        "retain-the-stored-graph",
        "[found]",
    ),
    "10-lightning": Loop(
        "model, batches = setup_autoencoder().values()\nfit(Autoencoder(model), batches)",
        "return-the-loss",
    ),
    "10-lightning-gan": Loop(
        "generator, discriminator, batches = setup_gan().values()\n"
        "fit(GAN(generator, discriminator), batches)",
        "detach-the-fake",
    ),
    "10-bert": Loop("train_bert(**setup_bert())", "detach-the-embeddings"),
    "10-bert-features": Loop("train_head(**setup_head())", "features-without-a-graph"),
    "10-unet": Loop("found = tune(**setup_unet(images=1))", "make-a-leaf", "[found]"),
    "10-checkpoint": Loop(
        "layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))\n"
        "logits = torch.randn(4, requires_grad=True)\n"
        "run_layers(layers, logits, torch.randn(2, 4, requires_grad=True))",
        "not-reentrant",
        "[each.grad for each in (logits, *layers.parameters())]",
    ),
    "10-compiled-losses": Loop(
        "pair = two_leaves()\nget_gradients(*pair)",
        "add-the-losses",
        "[each.grad for each in pair]",
    ),
    "10-compiled-average": Loop(
        "leaf = two_leaves()[0]\n"
        "track_average(torch.compile(loss_and_average, backend='aot_eager'), leaf)",
        "detach-the-average",
        "[leaf.grad]",
    ),
    "12-centre": Loop("train(Model(), torch.randn(3, 2, 8, 4))", "detach-the-centre"),
    "14-snntorch": Loop(
        "from snntorch import utils\n\ntrain_spiking(**setup_spiking())", "reset-the-neurons"
    ),
    "14-gpytorch": Loop("find_maximum(**setup_gp())", "fill-the-cache"),
    "14-deepxde": Loop(
        "import os\n\nos.environ['DDE_BACKEND'] = 'pytorch'\nimport deepxde as dde\n\n"
        "torch.set_default_device(None)\nfind_rate(**setup_decay())",
        "rate-in-the-equation",
    ),
    "14-torch-geometric": Loop("train_links(**setup_links())", "detach-the-message"),
    "14-peft": Loop("tune_adapter(**setup_adapter())", "original-without-a-graph"),
    "14-prune": Loop("train_pruned(**setup_attention())", "mask-in-the-loop"),
    "14-weight-norm": Loop("train_classes(**setup_classes())", "newer-weight-norm"),
    "14-parametrize-cached": Loop("train_cached(**setup_cached())", "cache-one-forward-pass"),
    "14-distributions": Loop("fit_choices(**setup_choices())", "distribution-in-the-loop"),
}
EXERCISES = [
    "01-two-losses",
    "03-lstm-state",
    "04-half-trained",
    "05-gan-shared-scores",
    "08-two-carriers",
    "09-energies-and-forces",
    "10-captured-condition",
    "12-prototypes",
    "13-hunt-1",
    "13-hunt-2",
    "13-hunt-3",
    "13-hunt-5",
]
FIRST_PAGE = sorted(path.stem for path in first_page.PROGRAMS.glob("*.py"))
FIRST_PAGE_RESULTS = {"jacobian": "rows", "optimized_input": "[latent]"}

# For the five forum threads, the book's fix must also be the first answer.
THREADS = [
    "03-thread",
    "04-thread",
    "04-fresh-features",
    "05-opening",
    "05-thread",
    "06-thread",
    "07-thread-leaf",
]
# A listed miss that is no longer one fails its test, so that this list stays true.
MISSES = {
    "07-thread": "The book's diff also replaces `loss2`, which is wrong but raises no error.",
}


def names_in(node, context):
    return {
        each.id
        for each in ast.walk(node)
        if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    }


def defined_by(statement):
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(each.asname or each.name).partition(".")[0] for each in statement.names}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    return names_in(statement, ast.Store) if isinstance(statement, ast.Assign) else set()


def globals_of(source):
    """The names that some code reads, and does not define."""
    tables, read = [symtable.symtable(source, "<cell>", "exec")], set()
    written = {each.get_name() for each in tables[0].get_symbols() if each.is_local()}
    for table in tables:
        tables += table.get_children()
        read |= {each.get_name() for each in table.get_symbols() if each.is_global()}
    return read - written


def script_for(chapter, code):
    """`code`, below the first definition in the chapter of each name that it needs."""
    statements = [
        (defined_by(each), "\n".join(cell.source.split("\n")[start - 1 : each.end_lineno]))
        for cell in chapter.source.cells
        if cell.cell_type == "code" and not {"starter", "solution"} & {*tags_of(cell)}
        for each in ast.parse(cell.source).body
        for start in [min(part.lineno for part in [each, *getattr(each, "decorator_list", [])])]
    ]
    own = {name for each in ast.parse(code).body for name in defined_by(each)}
    wanted, chosen = [*globals_of(code)], set()
    for name in wanted:
        number = next((n for n, (names, _) in enumerate(statements) if name in names), None)
        if number is not None and number not in chosen and name not in own:
            chosen.add(number)
            wanted += globals_of(statements[number][1])
    parts = [statements[number][1] for number in sorted(chosen)]
    return "\n\n".join(["import torch\n\ntorch.manual_seed(0)", *parts, code]) + "\n"


def exercise_cells():
    """The starter and the solution of each exercise that is a function to repair."""
    found = {}
    for chapter in CHAPTERS.values():
        for cell in chapter.source.cells:
            if cell.cell_type == "code" and {"starter", "solution"} & {*tags_of(cell)}:
                code, _, check = cell.source.rpartition("lessons.check(")
                name, _, function = check.rstrip(")\n").partition(", ")
                if f"def {function}(" in code:
                    found.setdefault(name.strip('"'), []).append((code, function))
    return found


def exercise_script(name, code, function):
    (definition,) = (each for each in ast.parse(code).body if defined_by(each) == {function})
    arguments = ", ".join(f"things[{each.arg!r}]" for each in definition.args.args)
    call = (
        "from backward_twice.lessons.exercises import all_exercises\n\n"
        f"things = all_exercises()[{name!r}].setup()\n{function}({arguments})"
    )
    return script_for(CHAPTERS[name[:2]], code + call)


def program(name):
    """The broken script, the script with the book's fix, and what else to compare."""
    if name in FIRST_PAGE:
        scripts = first_page.program(name), first_page.edited(name)
        seeded = (f"import torch\n\ntorch.manual_seed(0)\n{each}" for each in scripts)
        return *seeded, FIRST_PAGE_RESULTS.get(name, "[]")
    if name in EXERCISES:
        return *(exercise_script(name, *each) for each in exercise_cells()[name]), "[]"
    chapter, loop = CHAPTERS[name[:2]], LOOPS[name]
    broken = script_for(chapter, loop.call)
    diff = advice.named_blocks(chapter.prose).get(loop.fix, loop.fix)
    return broken, apply_diff(broken, diff), loop.result


def values_after(source, result):
    """Of every parameter that an optimizer stepped, and of `result`."""
    stepped = {}

    def note(optimizer, *_):
        stepped.update(
            {id(each): each for group in optimizer.param_groups for each in group["params"]}
        )

    with register_optimizer_step_post_hook(note), torch.random.fork_rng():
        names = first_page.run(source)
    values = [*stepped.values(), *eval(result, names)]
    return [torch.as_tensor(each).detach() for each in values if each is not None]


def agree(got, wanted):
    def is_close(one, other):
        return one.shape == other.shape and (one - other).norm() <= 2e-5 * other.norm() + 1e-7

    return all(any(is_close(one, each) for one in got) for each in wanted)


def place_of_the_books_fix(name, scratch):
    """Its number among the patches that passed, or None, and what `fix` printed."""
    broken, fixed, result = program(name)
    for folder, source in (("broken", broken), ("fixed", fixed)):
        (scratch / folder).mkdir()
        (scratch / folder / "train.py").write_text(source, encoding="utf-8")
    wanted = values_after(fixed, result)
    assert wanted, "The book's own fix must run, and give something to compare."
    outcome = fix("train.py", folder=scratch / "broken")
    assert outcome.first.get("kind") == "second_backward", outcome.out + outcome.err
    for number, answer in enumerate(outcome.passed, start=1):
        patched = patched_copy(scratch / "broken", answer["patch"], scratch / str(number))
        if agree(values_after((patched / "train.py").read_text(encoding="utf-8"), result), wanted):
            return number, outcome.out + outcome.err
    return None, outcome.out + outcome.err


@pytest.mark.parametrize("name", THREADS)
def test_the_first_answer_to_a_thread_is_the_books_fix(name, tmp_path):
    place, printed = place_of_the_books_fix(name, tmp_path)
    assert (place == 1) == (name not in MISSES), MISSES.get(name, printed)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [each for each in (*FIRST_PAGE, *LOOPS, *EXERCISES) if each not in THREADS]
)
def test_the_books_fix_is_among_the_answers(name, tmp_path):
    place, printed = place_of_the_books_fix(name, tmp_path)
    assert (place is not None) == (name not in MISSES), MISSES.get(name, printed)


@pytest.mark.thorough
def test_every_exercise_that_starts_with_the_error_is_listed():
    failing = []
    for name, (starter, _) in exercise_cells().items():
        try:
            first_page.run(exercise_script(name, *starter))
        except RuntimeError as error:
            failing += [name] * ("a second time" in str(error))
    assert failing == EXERCISES
