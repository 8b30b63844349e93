"""Puts the difference between the behaviours as one question, and each behaviour as an answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from backward_twice.model.findings import Check, Fix
from backward_twice.repair.behaviours import KINDS, Behaviour
from backward_twice.repair.boundary import Age
from backward_twice.repair.effects import Link
from backward_twice.repair.live.needs import with_needs
from backward_twice.repair.moves.base import Move, Patch, Problem
from backward_twice.repair.naming import Names, capital

Answer = Callable[[Behaviour], str]
THIS_ONE, WHICH_ONE = "Do you mean this?", "Which of these do you mean?"
CHANGES_THE_PAST = "This changes the gradients that had worked before the crash."
_BY_A_COPY = "That is inside the package, so your file replaces one of its functions."


def question_and_fixes(
    problem: Problem, behaviours: Sequence[Behaviour]
) -> tuple[str, tuple[Fix, ...]]:
    names = Names(problem)
    question, answer = (
        ("", lambda _: "")
        if _is_clear(problem, behaviours)
        else _question(problem, names, behaviours)
    )
    return question, tuple(_fix(problem, names, each, answer(each)) for each in behaviours)


def _is_clear(problem: Problem, behaviours: Sequence[Behaviour]) -> bool:
    """The first is sound and takes no leaf out of a loss, and any other would take some training away."""
    first, boundary = behaviours[0], problem.boundary
    # With several optimizers, a graph that is built again may be meant for only one of them.
    owners = [each for each in boundary.crash.optimizers if each.leaves & boundary.old_leaves]
    is_divided = first.kind.family == "rebuild" and len(owners) > 1
    is_alone = all(each.stops_training or each.effect.lost for each in behaviours[1:])
    return first.is_sound and not first.effect.unreached and is_alone and not is_divided


def _question(
    problem: Problem, names: Names, behaviours: Sequence[Behaviour]
) -> tuple[str, Answer]:
    """The first question that tells the two best behaviours apart."""
    rivals, subject = behaviours[:2], problem.subject
    questions: list[tuple[str, Answer]] = []
    if problem.boundary.age is not Age.ONCE:
        unit = "each iteration" if problem.boundary.age is Age.CARRIED else "the second loss"
        words = f"Should {unit} go on with {subject} from the one before?"
        questions.append((words, lambda each: "No." if each.kind.family == "reset" else "Yes."))
    if any(each.move.id == "create_graph" for each in rivals):
        words = f"Does the gradient from {problem.at(problem.boundary.earlier.site.place)} go into a loss?"
        questions.append((words, lambda each: "Yes." if each.move.id == "create_graph" else "No."))
    for each in behaviours:
        if links := each.effect.lost or each.effect.added or each.effect.unreached:
            questions.append(_about_training(problem, names, links))
    questions.append((f"Should the gradient go through {subject}?", _is_it_data))
    for compared in (rivals, behaviours[:3]):
        for words, answer in questions:
            if len(set(map(answer, compared))) > 1:
                return words, answer
    alone = behaviours[0].effect.lost or behaviours[0].effect.unreached
    if behaviours[1:] or not alone:
        return WHICH_ONE if behaviours[1:] else THIS_ONE, lambda _: ""
    return _about_training(problem, names, alone)


def _about_training(problem: Problem, names: Names, links: frozenset[Link]) -> tuple[str, Answer]:
    loss = next(
        each for each in problem.training.losses if any(link.loss is each for link in links)
    )
    own = frozenset(each for each in links if each.loss is loss)
    source, parts = names.grouped(own)[0]

    def answer(behaviour: Behaviour) -> str:
        # To build it in each iteration is the first half of training it. The other is an optimizer.
        is_ready = problem.boundary.age is Age.ONCE and behaviour.kind.family == "rebuild"
        effect = behaviour.effect
        return "Yes." if own & effect.trains or (is_ready and not own & effect.unreached) else "No."

    return f"Should {source} train {parts}?", answer


def _is_it_data(behaviour: Behaviour) -> str:
    is_cut = behaviour.effect.changes_the_past or behaviour.effect.weakens
    return "No, it is only data." if is_cut else "Yes."


def _fix(problem: Problem, names: Names, behaviour: Behaviour, answer: str) -> Fix:
    effect, notes = behaviour.effect, _notes(problem, names, behaviour)
    shared = Fix(
        "",
        "",
        "",
        answer=answer,
        trains=names.training(effect.trains),
        trained=frozenset(
            each.leaf for each in effect.trains if each.loss is problem.training.failing
        ),
        asks=bool(effect.unreached) or effect.weakens,
        changes_the_past=behaviour.changes_the_past,
        check=Check(harm=_warnings(names, behaviour), stops_training=behaviour.stops_training),
    )

    def written(move: Move, patch: Patch) -> Fix:
        kind = KINDS[move.id]
        cost = " ".join([kind.cost, *notes])
        return replace(
            with_needs(shared, problem, move, effect),
            kind=kind.name,
            text=move.deed,
            cost=cost,
            id=move.id,
            gradient=kind.gradient,
            changes=patch,
        )

    moves = (behaviour.move, *behaviour.fallbacks)
    ways = {patch: move for move in reversed(moves) for patch in move.patches[:2]}
    patches = dict.fromkeys(patch for move in moves for patch in move.patches[:2])
    copies = [written(replace(n, deed=f"{n.deed} {_BY_A_COPY}"), n.copy) for n in moves if n.copy]
    fixes = [
        *(written(ways[each], each) for each in patches),
        *(replace(n, asks=True) for n in copies),
    ]
    first, *others = fixes or [written(behaviour.move, ())]
    # Where the package has a method for this, it leaves that to its caller on purpose.
    upstream = next((each for each in moves if each.upstream), behaviour.move)
    is_meant = behaviour.move.id == "own_reset" and behaviour.move.patches
    changes, effect_in_words = () if is_meant else upstream.upstream, KINDS[upstream.id].cost
    return replace(first, other_ways=tuple(others), upstream=changes, effect=effect_in_words)


def _warnings(names: Names, behaviour: Behaviour) -> tuple[str, ...]:
    effect = behaviour.effect
    said = [f"No loss then trains {names.parts(effect.stopped)}."] if effect.stopped else []
    idle = sorted({names.term(*each) for each in effect.idle_terms})
    said += [f"{capital(each)} trains nothing." for each in idle[:2]]
    lost = (
        each
        for each in effect.lost
        if each.leaf not in effect.stopped and (each.loss, each.term) not in effect.idle_terms
    )
    said += [
        f"{capital(loss)} no longer trains {parts}." for loss, parts in names.grouped(lost)[:2]
    ]
    said += [
        f"{capital(loss)} then also trains {parts}."
        for loss, parts in names.grouped(effect.added)[:2]
    ]
    return tuple(said or [CHANGES_THE_PAST] * behaviour.changes_the_past)


def _notes(problem: Problem, names: Names, behaviour: Behaviour) -> list[str]:
    """A source that no optimizer holds does not train, whichever way its graph is mended."""
    boundary = problem.boundary
    held = {leaf for each in boundary.crash.optimizers for leaf in each.leaves}
    free = boundary.old_leaves - held - problem.training.failing.used
    if not (free and held) or boundary.age is not Age.ONCE:
        return []
    if behaviour.kind.family == "cut" or behaviour.effect.unreached:
        return [f"No optimizer holds {names.parts(free)}, which will then never train."]
    is_registered = not free <= problem.lookup.names.keys()  # the edit puts it on its module
    return [f"To train {names.parts(free)}, also give it to an optimizer."] * (not is_registered)
