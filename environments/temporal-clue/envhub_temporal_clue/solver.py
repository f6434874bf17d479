"""Proving with CP-SAT that clues leave only one set of answers.

Only its yes or no shapes a puzzle, never the solution or the proof that it finds, so any version gives the same one.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, TypeAlias, assert_never

from ortools.sat.python import cp_model

import envhub
from envhub_temporal_clue import clues as says
from envhub_temporal_clue.clues import Clue, Question
from envhub_temporal_clue.night import Spot
from envhub_temporal_clue.scene import VICTIM, Scene

Flag: TypeAlias = Any
"""A Boolean variable or its negation. OR-Tools' names for these types change between releases."""


def prune(scene: Scene, clues: Sequence[Clue], answers: Mapping[Question, str]) -> list[Clue]:
    """Drop each clue in turn if the rest still force the answers. None of those left can be spared."""
    rivals = _Rivals(scene, answers)
    switches = {clue: rivals.implying(clue) for clue in clues}
    proof = rivals.refute(switches)
    if proof is None:
        raise envhub.InfrastructureError("A generated puzzle has more than one solution. Please report its task id.")
    for clue in clues:
        rest = {other: switch for other, switch in switches.items() if other != clue}
        # A proof that did without this clue still stands, which saves asking again.
        if (found := rivals.refute(rest) if clue in proof else proof) is not None:
            switches, proof = rest, found
    return list(switches)


class _Rivals:
    """The nights that obey the rules, and yet answer some question differently."""

    def __init__(self, scene: Scene, answers: Mapping[Question, str]) -> None:
        self.scene = scene
        self.model: Any = cp_model.CpModel()
        self.at = {Spot(*pair): self._one_of(scene.rooms) for pair in product(scene.things, scene.times)}
        self.holder = {motive: self._one_of(scene.suspects) for motive in scene.motives}
        self.murder = {aspect: self._one_of(names) for aspect, names in scene.options.items()}
        self._require_movement()
        self._require_motives()
        self._require_murder()
        right = ((self.murder[one] if isinstance(one, str) else self.at[one])[answers[one]] for one in answers)
        self._any(*(~flag for flag in right))

    def refute(self, switches: Mapping[Clue, Flag]) -> set[Clue] | None:
        """Some of these clues that rule out every rival, or None if a rival fits them all."""
        self.model.clear_assumptions()
        self.model.add_assumptions(list(switches.values()))
        solver: Any = cp_model.CpSolver()
        settings = solver.parameters
        # These problems are easy, so preparing them costs more than it saves.
        settings.num_workers, settings.cp_model_presolve = 1, False
        settings.cp_model_probing_level = settings.linearization_level = settings.symmetry_level = 0
        settings.catch_sigint_signal = False  # Or the solver takes Ctrl-C away from Python.
        status = solver.solve(self.model)
        if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return None
        if status != cp_model.INFEASIBLE:
            raise envhub.InfrastructureError(f"OR-Tools gave no verdict on a puzzle: {solver.status_name(status)}.")
        used = set(solver.sufficient_assumptions_for_infeasibility())
        return {clue for clue, switch in switches.items() if switch.index in used or not used}

    def implying(self, clue: Clue) -> Flag:
        """A new flag. Where it is true, so is the clue."""
        flag = self.model.new_bool_var("")
        match clue:
            case says.At() | says.Murder():
                self._any(~flag, self._fact(clue))
            case says.Not(fact):
                self._any(~flag, ~self._fact(fact))
            case says.Beside(spot, direction, other):
                self._offset(flag, other, direction, spot)
            case says.Moved(spot, direction):
                self._offset(flag, Spot(spot.thing, self.scene.before(spot.time)), direction, spot)
            case says.Company(time, count):
                for room, there in self.at[Spot(VICTIM, time)].items():
                    present = sum(self.at[Spot(name, time)][room] for name in self.scene.suspects)
                    self.model.add(present == count).only_enforce_if([flag, there])
            case says.Holds(suspect, motive):
                self._any(~flag, self.holder[motive][suspect])
            case says.MurderBefore(time):
                earlier = self.scene.times[: self.scene.times.index(time)]
                self._any(~flag, *(self.murder["time"][one] for one in earlier))
            case says.Either(first, second):
                self._any(~flag, self.implying(first), self.implying(second))
            case says.If(condition, consequence):
                self._any(~flag, ~self._fact(condition), self.implying(consequence))
            case _:
                assert_never(clue)
        return flag

    def _require_movement(self) -> None:
        scene = self.scene
        for earlier, later in pairwise(scene.times):
            for name, room in product((VICTIM, *scene.suspects), scene.rooms):
                reach = (self.at[Spot(name, later)][one] for one in scene.exits(room).values())
                self._any(~self.at[Spot(name, earlier)][room], *reach)
            for weapon in scene.weapons:
                carrier = self._one_of(("nobody", *scene.suspects))
                self._together(carrier["nobody"], Spot(weapon, earlier), Spot(weapon, later))
                for name, time in product(scene.suspects, (earlier, later)):
                    self._together(carrier[name], Spot(weapon, time), Spot(name, time))

    def _require_motives(self) -> None:
        for name in self.scene.suspects if self.holder else ():
            self.model.add_exactly_one([holders[name] for holders in self.holder.values()])
            for motive, holders in self.holder.items():
                self._any(~holders[name], ~self.murder["suspect"][name], self.murder["motive"][motive])
                for time in self.scene.times:
                    self._together(holders[name], Spot(motive, time), Spot(name, time))

    def _require_murder(self) -> None:
        for index, (time, then) in enumerate(self.murder["time"].items()):
            for room, there in self.murder["room"].items():
                for since in self.scene.times[index:]:
                    self._any(~then, ~there, self.at[Spot(VICTIM, since)][room])
                for name, guilty in self.murder["suspect"].items():
                    self._any(~then, ~there, ~guilty, self.at[Spot(name, time)][room])
                    self._any(~then, ~there, guilty, ~self.at[Spot(name, time)][room])
                for weapon, used in self.murder.get("weapon", {}).items():
                    self._any(~then, ~there, ~used, self.at[Spot(weapon, time)][room])

    def _fact(self, fact: says.At | says.Murder) -> Flag:
        return self.at[fact.spot][fact.room] if isinstance(fact, says.At) else self.murder[fact.aspect][fact.value]

    def _offset(self, flag: Flag, start: Spot, direction: str, end: Spot) -> None:
        for room, there in self.at[start].items():
            target = self.scene.exits(room).get(direction)
            self._any(~flag, ~there, *([self.at[end][target]] if target else []))

    def _together(self, flag: Flag, first: Spot, second: Spot) -> None:
        for room, there in self.at[first].items():
            self._any(~flag, ~there, self.at[second][room])

    def _one_of(self, names: Iterable[str]) -> dict[str, Flag]:
        flags = {name: self.model.new_bool_var("") for name in names}
        self.model.add_exactly_one(list(flags.values()))
        return flags

    def _any(self, *flags: Flag) -> None:
        self.model.add_bool_or(flags)
