"""Where a new run's settings come from: the general defaults, `recommended`, a recipe and the user."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest

import envhub
import tiny
from envhub.store.database import Store
from envhub.store.runs import find_run
from envhub_trainer import SftConfig, TrainConfig, train
from envhub_trainer.run import defaults
from envhub_trainer.run.resolving import resolve_settings
from envhub_trainer.run.settings import Given, requested_settings
from toy_envs import Sums, Vowels

SOURCE = """
import envhub

class Quiz(envhub.Env):
    class Config(envhub.Config):
        word: str = "aa"

    recommended = {"steps": 7, "lora_rank": 2}

    def start(self, task):
        return "Go"

    def respond(self, message):
        return envhub.Step(rewards={"right": message.text == self.config.word}, done=True)

    def expert(self, rng):
        return self.config.word
"""
PROJECT = """
[project]
name = "quiz"
version = "1"
[project.entry-points."envhub.environments"]
quiz = "{}:Quiz"
"""
TUNED = (
    'lora_rank = 4\nwarm_start = true\ncompact = true\nwarm_start_optimizer = "muon"\nwarm_start_learning_rate = 0.004'
)


@pytest.fixture
def package(tmp_path, tiny_model):
    """Make an environment's package with recipes for the tiny model, and give its path."""

    def make(**recipes):
        name = f"quiz_{tmp_path.name.lower()}"
        folder = tmp_path / "quiz"
        (folder / name / "recipes").mkdir(parents=True)
        (folder / name / "__init__.py").write_text(SOURCE)
        (folder / "pyproject.toml").write_text(PROJECT.format(name))
        for recipe, text in recipes.items():
            (folder / name / "recipes" / f"{recipe}.toml").write_text(f"model = {json.dumps(tiny_model)}\n{text}")
        return str(folder)

    return make


def resolved(env, kind=TrainConfig, /, **given):
    with Store() as store:
        return resolve_settings(requested_settings(kind, env, Given(given), store))


def test_with_no_model_a_cpu_takes_the_recipe_and_its_model_and_says_so(package, tiny_model, cli):
    code, _, err = cli("train", package(small="lora_rank = 4\nmax_tokens = 2\nsteps = 0"), "-n", 1, "--run", "r")
    assert code == 0 and f"Model: {tiny_model}, which has a recipe" in err and "the recipe small of quiz" in err
    with Store() as store:
        stored = find_run(store, "r").config
    assert (stored["recipe"], stored["lora_rank"]) == ("small", 4)


def test_another_model_gets_what_is_recommended_and_nothing_of_the_recipe(package, tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    settings = resolved(package(small=TUNED), model=str(other))
    config = settings.config
    assert (settings.recipe, config.steps, config.lora_rank) == (None, 7, 2)
    assert (config.warm_start, config.compact, config.warm_start_optimizer) == ("auto", False, "adamw")


def test_the_user_outranks_the_recipe_which_outranks_what_is_recommended(package):
    config = resolved(package(small="lora_rank = 4\ngroups = 3"), groups=5).config
    assert (config.steps, config.lora_rank, config.groups) == (7, 4, 5)


@pytest.mark.parametrize(
    ("given", "is_compact"),
    [({}, True), ({"warm_start": False}, False), ({"steps": 1}, False), ({"teacher": "a/model"}, False)],
)
def test_a_recipes_compact_prompts_and_openings_need_a_run_that_begins_by_imitating(package, given, is_compact):
    config = resolved(package(small=f"{TUNED}\nopening_steps = 5"), **given).config
    assert (config.compact, config.opening_steps) == (is_compact, 5 if is_compact else 0)


def test_sft_takes_a_recipes_imitation_with_whole_prompts_and_no_grammar(package):
    config = resolved(package(small=f"{TUNED}\nconstrain = true\neval_every = 3"), SftConfig).config
    assert (config.optimizer, config.learning_rate, config.lora_rank) == ("muon", 0.004, 4)
    assert (config.compact, config.constrain, config.eval_every) == (False, False, 0)


def test_a_rate_that_was_tuned_for_one_optimizer_does_not_go_to_another(package):
    assert resolved(package(small=TUNED), SftConfig, optimizer="adamw").config.learning_rate == 5e-4


def test_a_run_without_a_grammar_takes_the_recipe_that_has_none(package):
    path = package(a="constrain = true\nlora_rank = 32", b="lora_rank = 8")
    assert resolved(path).recipe == "a"
    assert resolved(path, constrain=False).recipe == "b"
    assert resolved(lambda: envhub.make(path)).recipe == "b", "a wrapper may want other replies"


@pytest.mark.parametrize(
    ("text", "cause"), [('[env]\nword = "b"', "never changes the task"), ("step = 3", "recipe small: unknown setting")]
)
def test_a_bad_recipe_is_refused_by_name(package, text, cause):
    with pytest.raises(envhub.InputError, match=cause):
        resolved(package(small=text))


def test_a_recipe_is_no_part_of_the_test_and_a_file_with_no_model_is_none(package, caplog):
    path = package(small="steps = 3")

    def fingerprint():
        return envhub.evaluate(path, "expert", n=1, progress=False).results[0].exam.fingerprint

    before = fingerprint()
    next(Path(path).glob("*/recipes/small.toml")).write_text("steps = 4")
    assert fingerprint() == before and "small.toml is not taken as a recipe" in caplog.text


def test_tables_that_gave_way_to_recipes_change_nothing(tiny_model, caplog):
    class Older(Vowels):
        recommended = {"env": {"absent": 1}, "constrained": {"lora_rank": 2}, "groups": 3}  # noqa: RUF012

    config = resolved(Older, model=tiny_model).config
    assert (config.env, config.constrain, config.lora_rank, config.groups) == ({}, False, 16, 3)
    assert "recommends `env` and `constrained`, which is not read" in caplog.text


@pytest.mark.parametrize(("env", "model"), [(Sums, "granite-4.0-350m"), (Vowels, "SmolLM2-135M-Instruct")])
def test_with_no_recipe_a_cpu_gets_a_model_that_can_call_the_tools(env, model, monkeypatch):
    monkeypatch.setattr(defaults, "general_defaults", lambda *_: {"max_tokens": 8})  # So that nothing is downloaded.
    assert resolved(env).config.model.endswith(f"/{model}")


def test_a_file_gets_muon_and_a_share_of_its_rows_only_on_the_model_that_they_were_tuned_for(tmp_path, tiny_model):
    file = tmp_path / "rows.csv"
    file.write_text("text,label\n" + "".join(f"{'word ' * 200}{row},{'ab'[row % 2]}\n" for row in range(5200)))
    config = resolved(str(file), model=tiny_model).config
    assert (config.warm_start, config.warm_start_optimizer, config.warm_start_learning_rate) == (True, "adamw", 5e-4)
    assert config.warm_start_tasks > 4000
    [recipe] = envhub.hub.loading.environment(str(file), {}).recipes
    assert (recipe.settings["warm_start_optimizer"], recipe.settings["warm_start_tasks"]) == ("muon", 4000)


def test_the_reply_limit_holds_a_call_with_every_argument(tiny_model):
    def wide(alpha: str = "", beta: str = "", gamma: str = "", delta: str = "", epsilon: str = "") -> str:
        """Does nothing."""
        return ""

    class Wide(Sums):
        tools = (wide,)

    # The tiny model's tokens are bytes, and five arguments of 40 letters take over 256.
    assert resolved(Wide, model=tiny_model).config.max_tokens > 2 * 5 * 40
    assert resolved(Vowels, model=tiny_model).config.max_tokens == 256


def test_a_model_that_thinks_gets_room_to(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    tiny.tokenizer("qwen3").save_pretrained(tmp_path)
    assert resolved(Vowels, model=str(tmp_path)).config.max_tokens == 256 + 2048
    assert resolved(Vowels, model=str(tmp_path), template={"enable_thinking": False}).config.max_tokens == 256


@pytest.mark.parametrize("steps", [5, 9, 50, 64, 1000])
def test_a_run_has_at_least_six_checks(steps):
    every = TrainConfig().steps_between_checks(steps)
    assert 6 <= len({0, steps, *range(0, steps, every)}) <= 10


def test_a_run_keeps_a_setting_whose_default_has_changed_since(tmp_path, tiny_model):
    def written(name, source):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return str(tmp_path / name)

    train(written("before.py", SOURCE), model=tiny_model, run="r", steps=0, eval_tasks=1, max_tokens=1, progress=False)
    edited = written("after.py", SOURCE.replace('word: str = "aa"', 'word: str = "bb"\n        added: int = 1'))
    assert resolved(edited, run="r", resume=True).env.settings == {"word": "aa", "added": 1}
    with pytest.raises(envhub.InputError, match="cannot resume"):
        resolved(edited, run="r", resume=True, env={"word": "bb"})


def test_a_mixture_resumes_when_a_part_has_gained_a_setting(tmp_path, tiny_model):
    (before := tmp_path / "old_part.py").write_text(SOURCE)
    (after := tmp_path / "new_part.py").write_text(SOURCE.replace('"aa"', '"bb"\n        added: int = 1'))
    train([str(before), Vowels], model=tiny_model, run="r", steps=0, eval_tasks=1, max_tokens=1, progress=False)
    assert resolved([str(after), Vowels], run="r", resume=True).env.settings["quiz"] == {"word": "aa", "added": 1}


def test_files_in_a_mixture_leave_a_model_room_to_think(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path / "model")
    tiny.tokenizer("qwen3").save_pretrained(tmp_path / "model")
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for file in files:
        file.write_text("text,label\n" + "".join(f"row {row},{'ab'[row % 2]}\n" for row in range(30)))
    settings = resolved(list(map(str, files)), model=str(tmp_path / "model"))
    seen, _ = settings.env.make().reset(options={"task": settings.env.tasks.at("train", 0).id})
    assert (settings.config.max_tokens, seen.max_tokens) == (16 + 2048, None)


def test_a_recommended_split_and_a_model_for_sft_are_taken(tiny_model):
    class NoVal(Vowels):
        recommended = {"split": "test", "sft": {"model": tiny_model}}  # noqa: RUF012

        def tasks(self):
            return [envhub.Task(prompt=split, split=split) for split in ("train", "test")]

    config = resolved(NoVal, SftConfig).config
    assert (config.split, config.model) == ("test", tiny_model)
