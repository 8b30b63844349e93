"""Edits of chapter 13's project. Each is a list of a file, an old text and a new text."""

UNCACHED = ("model.py", "@cached_property", "@property")
DETACHED = ("trainer.py", "meter.add(errors)", "meter.add(errors.detach())")
RETAINED = ("trainer.py", "backward()", "backward(retain_graph=True)")
SOLVED = [UNCACHED, DETACHED]

ANOTHER_RIGHT_ANSWER = [
    ("model.py", "    @cached_property\n", ""),
    ("model.py", "self.influence @", "self.influence() @"),
    ("trainer.py", "= errors / errors.mean()", "= (errors / errors.mean()).detach()"),
]


def solved_but(file, old, new):
    return [*SOLVED, (file, old, new)]


# What the refusal must say, and the edits that it must say it for.
REFUSED = {
    "freed. That is in batch 2 of epoch 1": [],
    "freed. That is in batch 1 of epoch 2": [UNCACHED],
    "`loss.backward(retain_graph=True)`, retains": [RETAINED, DETACHED],
    "batch 1 of epoch 1, no gradient reaches `links`": [
        ("model.py", "softmax(dim=1)", "softmax(dim=1).detach()"),
        DETACHED,
    ],
    # The validation fills the cache again, with no graph.
    "batch 1 of epoch 2, no gradient reaches `links`": [
        ("trainer.py", ".step()\n", ".step()\n            del self.model.influence\n"),
        DETACHED,
    ],
    "Every gauge counts the same": [UNCACHED, ("trainer.py", "self.emphasis * errors", "errors")],
    "The penalty trains nothing": solved_but("trainer.py", " + self.penalty * size", ""),
    "Only the penalty trains": solved_but(
        "trainer.py", "return errors,", "return errors.detach(),"
    ),
    "last batch alone": solved_but("trainer.py", "self.total + value", "value"),
    "from the current batch": solved_but(
        "trainer.py", "self.emphasis * errors", "(errors / errors.mean()).detach() * errors"
    ),
    "through `upstream`": solved_but("model.py", "@ own", "@ own.detach()"),
    "Clear them": solved_but("trainer.py", "self.optimizer.zero_grad()", "pass"),
    "with the description": solved_but("trainer.py", "* size", "* size * 3"),
    "takes 6 optimizer steps": [UNCACHED, ("trainer.py", "self.epoch < epochs", "self.epoch < 1")],
    "raises SyntaxError": [("model.py", "def forward(", "def forward((")],
    "exit code 2": [("train.py", '"--epochs"', '"--rounds"')],
}
