"""What needs no library."""

import pytest

import envhub
from envhub_reasoning_gym import ReasoningGym
from envhub_reasoning_gym.expressions import is_antiderivative
from envhub_reasoning_gym.replies import as_reply, read_answer
from envhub_reasoning_gym.scoring import grade

EVALUATED = "binary_matrix countdown intermediate_integration n_queens puzzle24 simple_integration spiral_matrix"
METADATA = {"numbers": [1, 2, 3, 4], "integrand": "2*x", "variable": "x", "valid_answers": ["Q"]}


def unreachable(answer, entry):
    pytest.fail("The answer reached the library's scorer.")


def right(task, answer, reference="1", **metadata):
    return grade(task, answer, {"answer": reference, "metadata": METADATA | metadata}, unreachable)


@pytest.mark.parametrize("task", [*EVALUATED.split(), "string_insertion"])
def test_an_answer_is_never_run(task, tmp_path):
    mark = tmp_path / "mark"
    for answer in (f"open({str(mark)!r}, 'w')", "9**9**9**9", "exp(exp(exp(99*x)))", "(" * 400, "-" * 499 + "1", "\0"):
        assert not right(task, answer)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("8/(3 - 8/3)", True),
        ("8*3", False),  # Two numbers are left over.
        ("4*3*2*1", False),  # They are other numbers.
        ("8*3 + 3/8", False),  # 24.375
        ("8*3 + 3//8", False),
        ("8*8/(3 - 3)", False),
    ],
)
def test_the_target_is_made_exactly_from_the_given_numbers(answer, expected):
    assert right("puzzle24", answer, numbers=[3, 3, 8, 8]) is expected


@pytest.mark.parametrize(
    ("integrand", "answer"),
    [
        ("2*x", "x**2 + C"),
        ("1/x", "ln(abs(x)) + 7"),
        ("x*cos(x)", "x*sin(x) + cos(x)"),
        ("2*x*exp(x**2)", "E**(x**2)"),
        ("sqrt(x - 10)", "2*(x - 10)**(3/2)/3"),
        ("asin(9*x)", "x*asin(9*x) + sqrt(1 - 81*x**2)/9"),
        ("(5*x - 3)**4", "125*x**5 - 375*x**4 + 450*x**3 - 270*x**2 + 81*x"),
        ("x*exp(-9*x**2 - 30)", "-exp(-9*x**2 - 30)/18"),
    ],
)
def test_an_antiderivative_passes_in_any_form_and_a_near_miss_does_not(integrand, answer):
    assert is_antiderivative(answer, integrand, "x")
    for wrong in (f"{answer} + x", f"1.001*({answer})", "0", integrand):
        assert not is_antiderivative(wrong, integrand, "x")


@pytest.mark.parametrize("answer", ["Integral(2*x, x)", "integrate(2*x)", "y**2", "x^2"])
def test_the_integral_must_be_solved(answer):
    assert not right("simple_integration", answer)


@pytest.mark.parametrize(
    ("task", "reference", "good", "bad"),
    [
        ("coin_flip", "0.375", "3/8", "0"),
        ("coin_flip", "0.00003", "3e-5", "0"),
        ("coin_flip", "0.5", "0.5", "1e999999999"),
        ("game_of_life_halting", "False", "false", "True"),
        ("gsm_symbolic", "1200", "$1,200", "1200 or 1300"),
        ("number_sorting", "['1.5', '2.0']", "[1.5, 2]", "[1, 2]"),
        ("spell_backward", "tac", "Tac", "tack"),
    ],
)
def test_wrong_answers_that_the_library_accepts_are_wrong(task, reference, good, bad):
    assert right(task, good, reference) and not right(task, bad, reference)


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        ("rubiks_cube", "R999999999"),
        ("rush_hour", "A+999999999"),
        ("complex_arithmetic", "N aN"),
        ("gcd", ""),
        ("gcd", "1" * 20_001),
    ],
    ids=lambda text: text[:12],
)
def test_a_costly_or_empty_answer_stops_before_the_library(task, answer):
    assert not right(task, answer)


def test_partial_credit_earns_nothing():
    assert [grade("gcd", "4", {"answer": "4"}, lambda *_, score=score: score) for score in (0.99, 1)] == [False, True]


@pytest.mark.parametrize(
    ("reply", "reference", "answer"),
    [
        ("<answer>1</answer> No: <answer> 2 </answer>", "7", "2"),
        ("First carry.\n3 + 4 = **7**.", "7", "7"),
        ("My plan:\n```json\n[{}]\n```", None, "[{}]"),
        ("7 or 8", "7", "7 or 8"),
        ("The answer is A=1,B=2", "A=3,B=4", "A=1,B=2"),
        ("1 2 \n3 4\n", "0 0\n0 0", "1 2\n3 4"),
    ],
)
def test_a_reply_gives_one_answer(reply, reference, answer):
    assert read_answer(reply, reference) == answer


def test_the_expert_tags_only_an_answer_that_would_be_misread():
    assert as_reply("12") == "12"
    assert as_reply("the answer is no") == "<answer>the answer is no</answer>"


def test_a_refused_task_gives_its_reason():
    with pytest.raises(envhub.InputError, match="propositional_logic is not supported: repeating a premise"):
        ReasoningGym(task="propositional_logic")
