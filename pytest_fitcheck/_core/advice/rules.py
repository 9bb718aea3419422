"""The changes that may save memory. None changes what is computed, and none knows a library."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ..allocator.trace import Allocation, Trace
from .study import Step, Study

_GATHERING = ("cat", "to_host")
_LEAST_STEPS = 3  # of a list that grows
_LEAST_SHARE = 0.02  # of the peak
_Lines = tuple[str, ...]
_Key = TypeVar("_Key")


class Change(NamedTuple):
    """Its ``text`` has ``{}`` for its location."""

    text: str
    location: str | None
    trace: Trace


def dead_variables(study: Study) -> Iterator[Change]:
    """Yield a change for each variable that holds memory at the peak, and is not used again."""
    owned: dict[str, set[Allocation]] = defaultdict(set)
    for allocation in study.at_peak & study.owners.keys() & study.maker.keys():
        for owner in study.owners[allocation]:
            owned[owner.name].add(allocation)
    last = {name: max(map(study.last_use, found), key=_position) for name, found in owned.items()}
    at_peak = next((step for step in study.steps if step.position >= study.peak), None)
    running = at_peak.site.lines if at_peak else ()
    dead = {
        name
        for name, step in last.items()
        if step.position < study.peak and _outside_modules(step) not in running
    }
    dead -= {owner.name for each in study.owners.values() for owner in each if owner.is_named_later}
    # A list that is still growing has a rule of its own.
    complete = {
        name
        for name in dead
        if min(study.last_use(each).position for each in owned[name])
        >= max(study.born[each] for each in owned[name])
    }
    groups: dict[tuple[str, ...], set[Allocation]] = defaultdict(set)
    for allocation in {each for name in dead for each in owned[name]}:
        owners = {owner.name for owner in study.owners[allocation]}
        # A variable that is still used lets go of what its attribute does.
        keepers = {name for name in owners if not any(n.startswith(f"{name}.") for n in owners)}
        is_gathered = all(o.is_list and o.name not in complete for o in study.owners[allocation])
        if keepers <= dead and not is_gathered:
            roots = {
                name.partition(".")[0] if name.partition(".")[0] in dead else name
                for name in keepers
            }
            groups[tuple(sorted(roots))].add(allocation)
    for names, found in _large(study, groups):
        step = max((last[name] for name in names), key=_position)
        freed = {
            a: study.last_use(a).position for a in study.alike(found) if a not in study.at_peak
        }
        freed |= dict.fromkeys(found, step.position)
        text = (
            f"{_quoted(names)} is alive at the peak, and its values are not used after {{}}: "
            "delete it there"
        )
        yield Change(text, _outside_modules(step), study.changed(freed))


def needless_graphs(study: Study) -> Iterator[Change]:
    """Yield a change for each call whose graph no backward pass goes through."""
    for lines, found in _large(study, _graphs_beside(study, study.backward)):
        freed = {each: study.statement_end(each) for each in found}
        kept = sorted(found & study.at_peak, key=study.born.__getitem__)
        keepers = _keepers(study, kept[0]) & _keepers(study, kept[len(kept) // 2])
        text = "the graph that {} builds is never backpropagated"
        text += f", and {_quoted(keepers)} keeps it" if keepers else ""
        location = _deepest_shared(study, found, lines)
        yield Change(f"{text}: run that under torch.no_grad()", location, study.changed(freed))


def unread_gradients(study: Study) -> Iterator[Change]:
    """Yield the change that freezes every parameter whose gradient nothing reads."""
    idle = _idle_steps(study)
    if not idle or not (useful := study.backward - idle):
        return
    reached = {each for step in idle for each in step.inputs if each in study.maker}
    saved = {a for a in reached - study.owners.keys() if useful.isdisjoint(study.users[a])}
    for found in _graphs_beside(study, useful).values():
        saved |= set() if reached.isdisjoint(found) else found
    removed = {a for step in idle for a in step.outputs if study.maker.get(a) in idle}
    saved -= removed
    freed = {each: study.statement_end(each, study.backward) for each in saved}
    gradients = sum(each.size for each in removed & study.at_peak)
    if sum(each.size for each in saved & study.at_peak) > gradients:
        location = _deepest_shared(study, saved & study.at_peak, ())
    else:
        location = _outside_modules(max(idle, key=_position))
    text = "no optimizer reads some of the gradients that {} leads to: freeze those parameters"
    yield Change(text, location, study.changed(freed, removed))


def growing_lists(study: Study) -> Iterator[Change]:
    """Yield a change for each list that gathers the results of many steps on the card."""
    groups: dict[str, set[Allocation]] = defaultdict(set)
    for allocation in study.owners.keys() & study.maker.keys():
        for owner in study.owners[allocation]:
            groups[owner.name] |= {allocation} if owner.is_list and not owner.keeps_graph else set()
    for name, held in _large(study, groups):
        (site, count), *_ = Counter(study.maker[each].site for each in held).most_common()
        joined = {each for each in study.alike(held) if study.last_use(each).name == "cat"}
        found = sorted(held | joined, key=study.born.__getitem__)
        rounds = sorted(study.born[each] for each in found if study.maker[each].site == site)
        gathering = {
            step for each in found for step in study.users[each] if step.name in _GATHERING
        }
        freed = {each: study.last_use(each, gathering).position for each in found}
        # What is still computed with in a later step has to stay on the card.
        is_reused = any(
            sum(study.born[a] < at <= end for at in rounds) > 1 for a, end in freed.items()
        )
        if count >= _LEAST_STEPS and not is_reused:
            text = f"`{name}` gathers what {{}} makes in each step: move that to the CPU first, "
            text += "with whatever it is later combined with"
            trace = study.changed(freed, _made_from(study, gathering))
            yield Change(text, _outside_modules(study.maker[found[0]]), trace)


def growing_tensors(study: Study) -> Iterator[Change]:
    """Yield a change for each tensor that is made longer in each step, and is not computed with."""
    groups: dict[tuple[_Lines, str], set[Allocation]] = defaultdict(set)
    for allocation, step in study.maker.items():
        users = study.users[allocation]
        if (
            step.name == "cat"
            and users
            and all(u.name == "cat" and u.site == step.site for u in users)
        ):
            groups[step.site.lines, step.site.module] |= {allocation, *users[-1].outputs}
    for (lines, module), found in _large(study, groups):
        joins = {study.maker[each] for each in found}
        removed = _made_from(study, joins)
        parts = {a for step in joins for a in step.inputs if a in study.maker} - removed
        freed = {a: study.last_use(a, joins).position for a in parts if a not in study.owners}
        who = f"{module}, called from {{}}," if module else "{}"
        text = f"{who} joins each step's outputs on the card: gather them on the CPU, or keep less"
        yield Change(text, lines[-1] if lines else None, study.changed(freed, removed))


def math_attention(study: Study) -> Iterator[Change]:
    """Yield a change for each attention that keeps its whole matrix of scores."""
    groups: dict[tuple[_Lines, str], set[Allocation]] = defaultdict(set)
    for reason, grouped in itertools.groupby(study.steps, lambda step: step.fallback):
        steps = list(grouped)
        made = [a for step in steps for a in step.outputs if study.maker.get(a) is step]
        if reason and made:
            result = {
                a
                for a in made
                if any(not (u.fallback or u.site.is_backward) for u in study.users[a])
            }
            groups[steps[0].site.lines[-1:], reason] |= {*made} - result
    for (lines, reason), found in _large(study, groups):
        scores = max(each.size for each in found)
        gradients = {
            a for a, step in study.maker.items() if step.site.is_backward and a.size == scores
        }
        text = "the attention at {} takes the math kernel on this card. Remove the cause: "
        text += reason.replace("{", "(").replace("}", ")")
        yield Change(text, lines[-1] if lines else None, study.changed({}, found | gradients))


def _large(study: Study, groups: dict[_Key, set[Allocation]]) -> list[tuple[_Key, set[Allocation]]]:
    """Return the groups that hold enough at the peak to be worth a replay."""
    least = _LEAST_SHARE * sum(each.size for each in study.at_peak)
    return [(k, v) for k, v in groups.items() if sum(a.size for a in v & study.at_peak) > least]


def _graphs_beside(study: Study, backward: set[Step]) -> dict[_Lines, set[Allocation]]:
    """Return what each call's graph may hold, if none of these steps is one of its gradients."""
    nodes = {step.node for step in backward}
    forward = [step for step in study.steps if step.site.in_graph and not step.site.is_backward]
    needed = {each for step in forward if step.node in nodes for each in _starts(step.site.lines)}
    groups: dict[_Lines, set[Allocation]] = defaultdict(set)
    for step in forward:
        if lines := next((each for each in _starts(step.site.lines) if each not in needed), None):
            saved = (a for a in (*step.outputs, *step.inputs) if a in study.maker)
            saved = (a for a in saved if a not in study.owners)
            groups[lines].update(a for a in saved if backward.isdisjoint(study.users[a]))
    return groups


def _keepers(study: Study, allocation: Allocation) -> set[str]:
    """Return the variables whose graphs an allocation has gone into."""
    found = {allocation}
    for step in study.steps:
        if step.site.in_graph and not found.isdisjoint(step.inputs):
            found.update(step.outputs)
    return {owner.name for a in found for owner in study.owners.get(a, ()) if owner.keeps_graph}


def _idle_steps(study: Study) -> set[Step]:
    """Return the steps of backward passes whose results reach nothing outside those."""
    wanted: set[Allocation] = set()
    idle = set()
    for step in reversed(study.steps):
        if step.site.is_backward and step.name != "to_host" and wanted.isdisjoint(step.outputs):
            idle.add(step)
        else:
            wanted.update(step.inputs)
    return idle


def _made_from(study: Study, steps: Collection[Step]) -> set[Allocation]:
    """Return what some steps allocate, and all that is computed from that."""
    found: set[Allocation] = set()
    for step in study.steps:
        if step in steps or not found.isdisjoint(step.inputs):
            found.update(each for each in step.outputs if study.maker.get(each) is step)
    return found


def _starts(lines: _Lines) -> list[_Lines]:
    return [lines[:count] for count in range(1, len(lines) + 1)]


def _deepest_shared(study: Study, found: Collection[Allocation], lines: _Lines) -> str | None:
    """Return the deepest line outside any module that nearly all these bytes come through."""
    sizes: Counter[_Lines] = Counter()
    for allocation in found:
        site = study.maker[allocation].site
        sizes.update(dict.fromkeys(_starts(site.lines[: site.outside_modules]), allocation.size))
    least = 0.95 * sum(each.size for each in found)
    shared = (each for each, size in sizes.items() if size >= least and each[: len(lines)] == lines)
    return next(reversed(max([lines, *shared], key=len)), None)


def _outside_modules(step: Step) -> str | None:
    return next(reversed(step.site.lines[: step.site.outside_modules] or step.site.lines), None)


def _position(step: Step) -> int:
    return step.position


def _quoted(names: Iterable[str]) -> str:
    return ", with ".join(f"`{name}`" for name in sorted(names))
