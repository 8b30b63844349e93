import itertools
import re

import pytest
import torch
from torch import nn

from backward_twice import lessons
from tests.support import loops
from tests.support.helpers import cited, printed
from tests.support.workbenches import check_every_combination, code_on_screen

ENCODE = "code = encoder(data).tanh()"
SWITCHES = {
    "Retain": {".backward()": ".backward(retain_graph=True)"},
    "Encode in the loop": {ENCODE: "", "loss_of(": f"{ENCODE}\nloss_of("},
    "Detach <it>": {"head, code": "head, code.detach()"},
    "Train the head alone": {"optimizer.step()": "encoder.zero_grad()\noptimizer.step()"},
}


def make(switches=SWITCHES, function=loops.broken, **options):
    return lessons.workbench(
        function,
        switches,
        setup=loops.setup,
        reference=loops.resume,
        reference_is="fine",
        **options,
    )


@pytest.fixture(scope="module")
def bench():
    return make(other_objective={"Train the head alone": "a part of the gradient"})


def test_the_code_on_screen_does_what_is_shown(bench):
    seen = check_every_combination(bench, loops.broken, loops.setup, loops.resume)
    assert seen >= {"wasteful", "different", "wrong", "failed"}


def test_switches_stand_in_the_order_of_their_lines_and_edit_them(bench):
    labels = [each.label for each in bench.controls]
    assert labels == ["Encode in the loop", "Retain", "Detach <it>", "Train the head alone"]
    assert code_on_screen(bench.frame((1, 1, 1, 0))).split("\n")[:3] == [
        "for step in range(STEPS):",
        f"    {ENCODE}",
        "    loss_of(head, code.detach(), step).backward(retain_graph=True)",
    ]
    assert "<it>" not in bench._repr_html_()


def test_every_cited_line_is_printed(bench):
    for state in itertools.product((0, 1), repeat=4):
        assert cited(bench.frame(state)) <= printed(bench.frame(state))


def test_results_are_found_by_their_labels(bench):
    assert [bench[each].verdict for each in [(), "Retain", ("Retain", "Detach <it>")]] == [
        "error",
        "same",
        "wrong",
    ]
    with pytest.raises(KeyError, match="no switch 'Other'"):
        bench["Other"]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"switches": {}}, ValueError, "1 to 4 switches"),
        ({"switches": {"a": {"optimizer": "x"}}}, ValueError, "once, not 2 times"),
        ({"switches": {"a": {"absent": "x"}}}, ValueError, "once, not 0 times"),
        ({"function": lambda: None}, TypeError, "defined with `def`"),
        ({"other_objective": {"b": "words"}}, ValueError, "'b' is not one of the switches"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        make(**arguments)


def test_the_figure_marks_the_link_that_a_detach_cuts(bench):
    frame = bench.frame((1, 0, 1, 0))
    (cut,) = re.findall(r'<tr class="bt-fate-(\w+) bt-differs">(.*)', frame)
    assert cut[0] == "none" and "<code>encoder</code>" in cut[1]
    assert "bt-trains" in bench.frame((1, 0, 0, 0))
    assert "bt-differs" not in bench.frame((1, 0, 0, 0))


def test_a_gradient_that_is_cleared_is_not_called_absent(bench):
    verdict = re.search(r"bt-verdict.*", bench.frame((1, 0, 0, 1)))[0]
    assert "a gradient that nothing uses" in verdict and "No gradient" not in verdict


def two_models():
    encoder, head = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    return {"encoder": encoder, "head": head, "optimizer": optimizer, "x": torch.ones(3, 2)}


def probed(encoder, head, optimizer, x):
    code = encoder(x)
    own = code.square().sum()
    probe = head(code.detach()).sum()
    (own + probe).backward()
    optimizer.step()


def test_the_verdict_names_an_added_link_and_a_gradient_of_zero():
    switches = {"Join": {"code.detach()": "code"}, "Mute": {"+ probe": "+ 0 * probe"}}
    bench = lessons.workbench(
        probed, switches, setup=two_models, reference=probed, reference_is="as written"
    )
    added, muted = (re.sub("<.*?>", "", bench.frame(each)) for each in [(1, 0), (0, 1)])
    assert "probe trains encoder, which it does not in the reference." in added
    assert "probe gives head a gradient of zero" in muted
