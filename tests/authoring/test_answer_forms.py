"""With no expert, the check must find how a task's answer is given."""

import re

import envhub


class Sums(envhub.ToolEnv):
    rewards = (envhub.rewards.Exact(),)

    def tasks(self):
        return [envhub.Task(prompt=f"Add 500 to {n}.", answer=n + 500) for n in range(60)]


def failures(kind):
    return {one.rule: one.problem for one in envhub.check(kind, tasks=6).failures}


def tagged(reply):
    return "".join(re.findall(r"<answer>(.*)</answer>", reply))


def test_a_list_of_right_answers_is_sound():
    class Either(Sums):
        def tasks(self):
            return [
                envhub.Task(prompt=task.prompt, answer=[task.answer, f"{task.answer}.0"]) for task in Sums().tasks()
            ]

    assert not failures(Either)


def test_a_tool_that_takes_the_answer_as_a_number_is_sound():
    class Submitted(Sums):
        rewards = (lambda task, answer: answer == task.answer,)

        @envhub.tool(final=True)
        def submit(self, total: int) -> int:
            """Give the answer."""
            return total

    assert not failures(Submitted)


def test_an_answer_that_must_be_tagged_is_sound():
    class Tagged(Sums):
        rewards = (lambda task, answer: tagged(answer) == str(task.answer),)

    assert not failures(Tagged)


def test_hedging_inside_the_tag_is_caught():
    class Loose(Sums):
        rewards = (lambda task, answer: str(task.answer) in tagged(answer),)

    assert "Every option at once, as in <answer>" in failures(Loose)["tricks"]


def test_an_expert_that_tags_its_answer_does_not_give_the_trick_away():
    class Shown(Sums):
        def expert(self, rng):
            return f"<answer>{self.task.answer}</answer>"

    class Loose(Shown):
        rewards = (lambda task, answer: f"<answer>{task.answer}</answer>" in answer,)

    assert not failures(Shown) and list(failures(Loose)) == ["tricks"]
