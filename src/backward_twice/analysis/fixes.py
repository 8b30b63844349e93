"""The fixes for a reused graph: each says where it goes and what it gives up."""

from __future__ import annotations

import re

from backward_twice.analysis.findings import Fix, at, quoted
from backward_twice.analysis.program import Program
from backward_twice.analysis.situation import Situation


class Fixes:
    def __init__(self, situation: Situation, program: Program) -> None:
        self.situation, self.program = situation, program
        self.home = home = situation.crash.site.place
        self.name = quoted(situation.names, "the tensor")
        self.plain = situation.names[0] if situation.names else "tensor"
        self.created = at(situation.created, home, "the line that makes it")
        self.reused = at(situation.reused, home, "the line that uses it again")
        self.freed = at(situation.freed, home, "the earlier backward call")
        self.failed = at(home, home, "the failing call")
        owners = dict.fromkeys(
            (leaf.name or "").rpartition(".")[0] or leaf.name for leaf in situation.old_leaves
        )
        sources = [each for each in owners if each]
        roots = {re.split(r"[.\[]", each)[0] for each in sources}
        self.source = quoted(
            tuple(sources if len(sources) == 1 or len(roots) > 1 else roots), "what made it"
        )

    def detach_state(self) -> Fix:
        path = self.plain
        stores = [
            each for each in self.program.assignments(path) if each.place.function != "__init__"
        ]
        cost = "Gradients then stop at the edge of each iteration."
        if stores and stores[-1].is_in_place and stores[-1].place.source.count("append"):
            where = at(stores[-1].place, self.home)
            return Fix(
                "detach_carried_state", f"On {where}, append a `.detach()` of the value.", cost
            )
        if match := re.fullmatch(r"(\w+)\[-?\d+\]", path):
            code = f"{match[1]} = [each.detach() for each in {match[1]}]"
        elif re.search(r"\[-?\d+\]$", path):
            container = path.rpartition("[")[0]
            code = f"{container} = [each.detach() for each in {container}]"
        else:
            code = f"{path} = {path}.detach()"
        after = self.freed if self.situation.freed else self.failed
        text = f"In the loop, after {after}, add `{code}`."
        if len(self.situation.names) > 1 and self.situation.is_recorded:
            text += " Do the same for any other state that is carried with it."
        return Fix(
            "detach_carried_state",
            f"{text} If it should start afresh each time, reset it instead.",
            cost,
        )

    def one_backward_for_many_iterations(self) -> Fix:
        text = (
            "If gradients should flow between iterations, add up the losses of several, call backward "
            f"once on the sum, and only then step and detach {self.name}."
        )
        return Fix("sum_losses", text, "Memory grows with the number of iterations in the sum.")

    def restart_total(self) -> Fix:
        text = f"Start {self.name} from zero after {self.freed}. For a total that is only logged, add `.item()`."
        return Fix(
            "detach_carried_state",
            text,
            "Each backward then covers only the losses since the last.",
        )

    def backward_after_total(self) -> Fix:
        text = f"If you want the gradient of the whole total, call backward once, after the last addition to {self.name}."
        return Fix("sum_losses", text, "All the forward passes stay in memory until then.")

    def no_grad(self, condition: str = "") -> Fix:
        action = f"run {self.created} under `with torch.no_grad():`, or detach {self.name} there."
        text = f"{condition}, {action}" if condition else action[0].upper() + action[1:]
        return Fix(
            "no_grad_or_detach_constant",
            text,
            f"{_capital(self.source)} gets no gradient through it.",
        )

    def as_data(self) -> Fix:
        return self.no_grad(f"If {self.name} is only data, such as a target or a statistic")

    def recompute(self, condition: str = "") -> Fix:
        before = self.reused if self.situation.reused else self.failed
        action = f"compute {self.name} afresh for each backward: move the work of {self.created} to just before {before}."
        text = f"{condition}, {action}" if condition else action[0].upper() + action[1:]
        return Fix("recompute_in_loop", text, "That part of the forward pass runs every time.")

    def recompute_if_trained(self) -> Fix:
        return self.recompute(
            f"If {self.source} should train through it (an optimizer must then hold its parameters)"
        )

    def skip_cache(self) -> Fix:
        text = f"While {self.source} trains, do not reuse {self.name}: run {self.created} in every forward pass."
        return Fix("recompute_in_loop", text, "The cache then saves time only in evaluation.")

    def cut_and_resume(self) -> Fix:
        text = (
            f"After {self.created}, make `leaf = {self.plain}.detach().requires_grad_()` and use `leaf` in the loop. "
            f"After the loop, call `{self.plain}.backward(leaf.grad)` once."
        )
        return Fix("cut_and_resume", text, f"{_capital(self.source)} can step only after the loop.")

    def make_leaf(self) -> Fix:
        name = self.plain
        text = (
            f"Before the loop, make it a leaf: `{name} = {name}.detach().requires_grad_()`. Update it in "
            f"place under `torch.no_grad()` and set `{name}.grad = None`, or give it to an optimizer."
        )
        return Fix(
            "no_grad_or_detach_constant",
            text,
            f"Only {self.name} is optimized, not what first made it.",
        )

    def detach_for_other_model(self) -> Fix:
        situation = self.situation
        owners_stepped = any(each in situation.stepped for each in situation.owners)
        if owners_stepped or situation.changed:
            where = f"in the loss of {self.failed}" + (
                f" ({self.reused})" if situation.reused else ""
            )
        elif situation.stepped and situation.owners:
            use = situation.earlier_use
            where = f"in the loss of {self.freed}" + (f" ({at(use, self.home)})" if use else "")
        else:
            where = f"in each loss that should not train {self.source}"
        text = f"Use `{self.plain}.detach()` {where}."
        return Fix(
            "detach_for_other_model", text, f"That loss then sends no gradient to {self.source}."
        )

    def sum_losses(self, condition: str = "") -> Fix:
        calls = (
            "the losses"
            if self.situation.is_same_line
            else f"the losses of {self.freed} and {self.failed}"
        )
        action = f"add {calls}, call backward once on the sum, and step after that."
        text = f"{condition}, {action}" if condition else action[0].upper() + action[1:]
        return Fix("sum_losses", text, "Every parameter gets the gradient of the sum, in one step.")

    def retain(self, condition: str = "") -> Fix:
        which = (
            ", in every call but the last" if self.situation.is_same_line else ", the earlier call"
        )
        where = (
            self.freed if self.situation.freed or not self.situation.is_same_line else self.failed
        )
        action = f"pass `retain_graph=True` on {where}{which}."
        text = f"{condition}, {action}" if condition else action[0].upper() + action[1:]
        return Fix("retain_graph_is_right", text, "The saved tensors stay in memory for longer.")

    def create_graph(self) -> Fix:
        text = (
            f"If the gradient from {self.freed} goes into a loss, pass `create_graph=True` there."
        )
        return Fix("create_graph", text, "The backward pass is recorded too, which takes memory.")

    def drop_one_call(self) -> Fix:
        text = f"Call backward once for each forward pass: remove the call on {self.freed} or on {self.failed}."
        return Fix(
            "remove_duplicate_backward", text, "Nothing, unless the loss was meant to count twice."
        )

    def non_reentrant(self) -> Fix:
        text = f"Pass `use_reentrant=False` to `checkpoint`, or hand it {self.name} as an argument."
        return Fix(
            "non_reentrant_checkpoint", text, "Nothing: the gradients are those of the plain model."
        )


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
