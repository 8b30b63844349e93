"""The kinds of exercise, and what each says about an attempt."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from backward_twice.adapters.api.explaining import evidence_of
from backward_twice.adapters.api.judging import judge
from backward_twice.adapters.api.latest import remember
from backward_twice.analysis.gradients import Match
from backward_twice.capture.recording.watcher import Watcher
from backward_twice.capture.runs.running import Function, Setup, bind, build, seeded
from backward_twice.lessons.exercises.mistakes import find_mistake
from backward_twice.model.evidence import Evidence
from backward_twice.model.runs import Raised, Trial
from backward_twice.repair.diagnosis import diagnose
from backward_twice.views import text
from backward_twice.views.display import Shown
from backward_twice.views.widgets.outcome import describe_match


@dataclass(repr=False)
class Feedback(Shown):
    passed: bool
    reason: str

    def __str__(self) -> str:
        return text.printable(f"{self._word()} {self.reason}")

    def _word(self) -> str:
        return "✓ Solved." if self.passed else "Not yet."

    def _repr_html_(self) -> str:
        style = "bt-notice bt-right" if self.passed else "bt-notice"
        return text.styled(
            f'<div class="{style}"><b>{self._word()}</b> {text.prose(self.reason)}</div>'
        )


class Exercise(Protocol):
    def check(self, attempt: Any) -> Feedback: ...


@dataclass(frozen=True)
class Repair:
    """Repair a loop, so that its gradients are those of `reference`, within optional budgets.

    `mistakes` has a sentence for each likely mistake, and a loop that makes it. An attempt gets
    that sentence if it has that loop's gradients. With `names_carriers`, an error comes with the
    tensors that lead into the old graph. Leave that off where finding them is the exercise.
    """

    setup: Setup
    reference: Function
    allows_retaining: bool = False
    max_mib: float | None = None
    max_nodes: int | None = None
    mistakes: Mapping[str, Function] = field(default_factory=dict)
    names_carriers: bool = False

    def check(self, attempt: Any) -> Feedback:
        try:
            with seeded():
                bind(attempt, build(self.setup))
        except TypeError as error:
            return Feedback(False, str(error))
        reference = "of this exercise"
        judged = judge({reference: self.reference, "attempt": attempt}, self.setup, reference)
        trial, result = judged["attempt"].trial, judged["attempt"].result
        if trial.error:
            evidence = self._keep_for_explain(attempt)
            carriers = _about_carriers(evidence) if self.names_carriers else ""
            return Feedback(False, f"{_about_error(trial.error)} {carriers}".rstrip())
        if result.verdict == "unknown":
            return Feedback(False, f"It runs, but it cannot be checked: {result.doubt}.")
        if problem := _about_gradients(result.matches):
            mistake = find_mistake(attempt, self.setup, self.reference, self.mistakes)
            if not mistake and "missing" in result.gradients.values():
                mistake = "Something is detached that should train, or a loss is left out."
            return Feedback(False, f"{problem} {mistake}".rstrip())
        if problem := self._about_costs(trial):
            return Feedback(False, problem)
        return Feedback(
            True,
            f"Every gradient matches the reference. Backward ran {trial.nodes_run:,} nodes, "
            f"and tensor memory peaked at {text.size(trial.peak_bytes)}.",
        )

    def _keep_for_explain(self, attempt: Function) -> Evidence | None:
        """The error never reaches the notebook, so it is made once more, under a recording."""
        with seeded(), contextlib.redirect_stdout(io.StringIO()), Watcher() as watcher:
            try:
                bind(attempt, build(self.setup))()
            except Exception as error:
                evidence = evidence_of(error, watcher)
                remember(evidence)
                return evidence
        return None

    def _about_costs(self, trial: Trial) -> str:
        right = "The gradients are right, but"
        if self.max_mib is not None and trial.peak_bytes > self.max_mib * 2**20:
            peak = text.size(trial.peak_bytes)
            return f"{right} tensor memory peaks at {peak}, and the budget is {self.max_mib:g} MiB."
        if self.max_nodes is not None and trial.nodes_run > self.max_nodes:
            return f"{right} backward runs {trial.nodes_run:,} nodes, and the budget is {self.max_nodes:,}."
        if trial.retains and not self.allows_retaining:
            return f"{right} a backward call retains its graph, and this loop can do without that."
        return ""


def _about_error(error: Raised) -> str:
    place = error.site.place
    where = f"Line {place.line}, `{place.source.strip()}`," if place else "Your function"
    return about_message(where, str(error))


def about_message(where: str, message: str) -> str:
    if "second time" in message:
        return f"{where} reaches saved tensors that an earlier backward has freed."
    if "modified by an inplace operation" in message:
        return (
            f"{where} needs a saved tensor that has since been changed in place. If you retain a "
            "graph across an optimizer step, that step is the change."
        )
    if "does not require grad" in message:
        return f"{where} starts from a tensor with no graph: too much is detached."
    return f"{where} raises {message}"


def _about_carriers(evidence: Evidence | None) -> str:
    """Names the tensors that lead into the old graph, and leaves the fix to the learner."""
    try:
        findings = diagnose(evidence) if evidence else []
    except Exception:  # A check never raises, and it has the error to report.
        return ""
    for finding in findings[:1]:
        if finding.is_certain and finding.carried_by:
            names = text.listing(f"`{each}`" for each in finding.carried_by)
            verb = "lead" if finding.carried_by[1:] else "leads"
            return f"{names} {verb} into the old graph."
    return ""


def _about_gradients(matches: Mapping[str, Match]) -> str:
    missing = [f"`{name}`" for name, match in matches.items() if match.status == "missing"]
    if missing:
        return f"It runs, but it does not train {text.listing(missing)}."
    for name, match in sorted(matches.items(), key=lambda item: item[1].first_step):
        if match.status == "different":
            return f"It runs, but the gradient of `{name}` is not the reference's: {describe_match(match)}."
    return ""


@dataclass(frozen=True)
class Prediction:
    """Predict what some code does. `observe` runs that code and returns the answer.

    An answer is one value or a set. `reasons` says, for a wrong value or for an item that is
    wrongly in or out of the set, what the reader has overlooked.
    """

    observe: Callable[[], Any]
    reasons: Mapping[Hashable, str] = field(default_factory=dict)
    otherwise: str = "Follow the graph back from the loss, one node at a time."

    def check(self, attempt: Any) -> Feedback:
        if attempt is None or attempt is ...:
            return Feedback(False, "Write your prediction in the cell, and run it again.")
        with seeded():
            answer = self.observe()
        if isinstance(answer, (set, frozenset)):
            problem = self._about_set(attempt, answer)
        elif type(attempt) is not type(answer):
            problem = (
                f"The answer is of type `{type(answer).__name__}`, not `{type(attempt).__name__}`."
            )
        else:
            problem = "" if attempt == answer else f"Not `{attempt!r}`. {self._reason(attempt)}"
        return Feedback(not problem, problem or "That is what happens when the code runs.")

    def _about_set(self, attempt: Any, answer: set[Any] | frozenset[Any]) -> str:
        is_collection = isinstance(attempt, (set, frozenset, list, tuple))
        if not is_collection or not all(isinstance(item, Hashable) for item in attempt):
            return "The answer is a set, such as `{'a', 'b'}`."
        for item in sorted(set(attempt) - answer, key=repr):
            return f"`{item!r}` does not belong. {self._reason(item)}"
        for item in sorted(answer - set(attempt), key=repr):
            return f"Something is missing. {self._reason(item)}"
        return ""

    def _reason(self, wrong: Any) -> str:
        return (
            self.reasons.get(wrong, self.otherwise)
            if isinstance(wrong, Hashable)
            else self.otherwise
        )
