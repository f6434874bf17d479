import json
import shlex
import shutil
from pathlib import Path

import pytest

import envhub

GAME = '''
from pathlib import Path

import envhub
from answers import ANSWER


class SayWord(envhub.Env):
    """Say the word."""

    def start(self, task):
        return (Path(__file__).parent / "prompt.txt").read_text()

    def respond(self, message):
        return envhub.Step(rewards={"right": message.text == ANSWER}, done=True)

    def expert(self, rng):
        return ANSWER
'''


def write_game(folder, word="yes", more=""):
    folder.mkdir()
    (folder / "answers.py").write_text(f"ANSWER = {word!r}")
    (folder / "prompt.txt").write_text(f"Say {word}.")
    (folder / "game.py").write_text(GAME + more)
    return folder / "game.py"


def test_two_files_keep_their_own_siblings_and_data(tmp_path):
    files = {word: write_game(tmp_path / word, word) for word in ("yes", "no")}
    for word in ("yes", "no", "yes"):
        env = envhub.make(files[word])
        assert env.reset()[0].messages[0].text == f"Say {word}."
        assert env.step(word)[1] == 1


def test_a_sibling_module_is_part_of_the_fingerprint(tmp_path):
    files = [write_game(tmp_path / name, word) for name, word in [("a", "yes"), ("b", "yes"), ("c", "no")]]
    first, same, other = (one.exam.source for one in envhub.evaluate(files, "expert", n=2).results)
    assert first == same != other


def test_one_of_several_classes_is_picked_after_a_colon(tmp_path, cli):
    file = write_game(tmp_path / "two", more="\nclass Other(envhub.Env):\n    max_turns = 3\n")
    code, _, err = cli("info", file)
    assert code == 2 and f"Pick one, as in {file}:SayWord" in err
    assert envhub.make(f"{file}:Other").max_turns == 3
    assert "Did you mean 'Other'" in cli("info", f"{file}:Othr")[2]
    assert cli("info", f"{file}:SayWord")[1].startswith("say-word (ready)\nSay the word.")


def test_a_copy_of_a_package_loads_beside_the_original(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "environments/tic-tac-toe", tmp_path / "copy")
    with (tmp_path / "copy/envhub_tic_tac_toe/__init__.py").open("a") as file:
        file.write("TicTacToe.max_turns = 99\n")
    monkeypatch.chdir(tmp_path)
    copied = [envhub.make(name).max_turns == 99 for name in ("tic-tac-toe", "copy", "tic-tac-toe")]
    assert copied == [False, True, False]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("absent.py", None, "There is no file or folder"),
        ("empty.py", "import envhub", "defines no subclass"),
        ("typo.py", "def", "SyntaxError"),
        ("exits.py", "raise SystemExit(0)", "failed to load"),
        ("notes.txt", "", "neither a folder nor a .py file"),
        (".", None, "has no pyproject.toml"),
    ],
)
def test_a_bad_path_is_refused_with_its_cause(tmp_path, cli, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    code, _, err = cli("info", tmp_path / name)
    assert code == 2 and cause in err


def test_a_result_verifies_from_anywhere_and_its_export_names_no_path(tmp_path, cli, monkeypatch):
    file = write_game(tmp_path / "my game")
    monkeypatch.chdir(file.parent)
    [result] = json.loads(cli("eval", "game.py", "-m", "expert", "-n", 3, "--json")[1])["results"]
    assert "expert" in cli("leaderboard", "game.py")[1]
    monkeypatch.chdir(tmp_path)
    assert cli("verify", result["id"])[0] == 0
    cli("results", "export", result["id"], "out.json")
    assert "my game" not in Path("out.json").read_text()
    Path("out.json").write_text(json.dumps(json.loads(Path("out.json").read_text()) | {"path": str(file)}))
    assert "cannot be replayed" in cli("verify", "out.json")[2]
    assert cli("verify", "out.json", "--env", file)[0] == 0


@pytest.mark.slow
def test_a_run_resumes_and_its_next_steps_work(tmp_path, cli, tiny_model):
    file = write_game(tmp_path / "my game")
    small = ["--groups", 1, "--group-size", 2, "--max-tokens", 2, "-n", 1]
    out = cli("train", file, "--model", tiny_model, "--steps", 1, *small)[1]
    compare, more = (shlex.split(out.partition(label)[2].splitlines()[0])[1:] for label in ("Compare:", "Train on:"))
    assert cli(*compare, "-n", 1)[0] == 0
    assert json.loads(cli(*more, "--json")[1])["steps"] == 2
    assert json.loads(cli("train", file, "--resume", "--steps", 3, "--json")[1])["run"] == "say-word-1"
