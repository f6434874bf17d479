"""From a reply to the one answer in it, and from a question to its reference answer."""

import json
import re
from importlib import import_module

import envhub
from envhub_reasoning_gym.questions import Entry

_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def read_answer(reply: str, reference: str | None) -> str:
    """The last `<answer>` tag. With none, the whole reply if the answer is a grid or a plan, or else its final answer.

    Only the shape of `reference` matters. One reading is chosen before grading, so that a reply gets one guess.
    """
    _, opened, rest = reply.rpartition("<answer>")
    inside, closed, _ = rest.partition("</answer>")
    if opened and closed:
        answer = inside
    elif reference is None or "\n" in reference:
        answer = reply
    else:
        answer = envhub.rewards.final_answer(reply)
    if len(fenced := answer.split("```")) == 3:
        answer = fenced[1].removeprefix("json")
    if reference is not None and _NUMBER.fullmatch(reference):
        answer = answer.rpartition("=")[2].lstrip("*` ").rstrip("*`. \n")
    return tidy(answer)


def as_reply(answer: str) -> str:
    """Bare where that reads back the same, since it is cheaper to sample."""
    return answer if answer and read_answer(answer, answer) == answer else f"<answer>{answer}</answer>"


def tidy(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.strip().split("\n"))


def reference_answer(task: str, entry: Entry) -> str | None:
    match task:
        case "graph_color":
            return json.dumps(entry["metadata"]["possible_answer"])
        case "rubiks_cube":
            return str(entry["metadata"]["example_correct_answer"])
        case "intermediate_integration" if "Integral" in entry["answer"]:
            # The library leaves some unsolved. This text is its own, never a model's.
            return str(import_module("sympy").sympify(entry["answer"]).doit())
    return None if entry["answer"] is None else tidy(str(entry["answer"]))
