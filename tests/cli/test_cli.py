import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from endpoints import refusing
from envhub.cli.options import assignments
from envhub.store.database import Store
from envhub.store.runs import RunLog, list_runs
from envhub.terminal import printable

SMALL = ("--groups", 2, "--group-size", 2, "-n", 2, "--max-tokens", 2)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import envhub; envhub.make('tic-tac-toe').reset()", {"torch", "transformers", "envhub_trainer"}),
        ("from envhub.cli.app import main; assert main(['list']) == 0", {"torch", "transformers", "envhub_trainer"}),
        ("from envhub.cli.app import main; assert main(['--help']) == 0", {"torch", "numpy", "sqlite_utils", "openai"}),
        ("from envhub.cli.app import main; assert main(['train', 'nope']) == 2", {"torch", "openai"}),
    ],
)
def test_light_paths_import_nothing_heavy(code, absent):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], capture_output=True, text=True
    )
    assert done.returncode == 0 and not absent & set(done.stdout.splitlines()[-1].split())


def test_info_shows_settings_and_players(cli):
    code, out, _ = cli("info", "tic-tac-toe")
    assert code == 0 and "random | perfect" in out and "expert, random" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train tictactoe", "Did you mean 'tic-tac-toe'?"),
        ("info tic-tac-to", "Did you mean 'tic-tac-toe'?"),
        ("train tic-tac-toe --set oponent=perfect", "tic-tac-toe: unknown setting 'oponent'. Did you mean 'opponent'?"),
        ("train tic-tac-toe --set opponent=hard", "'random' or 'perfect'"),
        ("train tic-tac-toe --set opponent", "KEY=VALUE"),
        ("train tic-tac-toe -o lerning_rate=1", "Did you mean 'learning_rate'?"),
        ("train tic-tac-toe --lr nan", "learning_rate"),
        ("train tic-tac-toe --loss ppo", "grpo, dapo"),
        ("train tic-tac-toe --group-size 1", "group_size"),
        ("train tic-tac-toe --split train", "'val' or 'test'"),
        ("train tic-tac-toe --config absent.toml", "Cannot read absent.toml"),
        ("train tic-tac-toe --model ./absent", "Cannot load the model './absent'"),
        ("train tic-tac-toe --model .", "no config.json"),
        ("train tic-tac-toe --resume", "no run of 'tic-tac-toe'"),
        ("train tic-tac-toe --backend vllm", "--vllm-url"),
        ("train tic-tac-toe --vllm-url http://me:hunter2@localhost", "VLLM_API_KEY"),
        ("train tic-tac-toe -o device=cuda:63", "no cuda:63 device"),
    ],
)
def test_bad_input_gives_a_short_message_and_exit_code_2(cli, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, err = cli(*arguments.split())
    assert (code, out) == (2, "") and cause in err
    assert "Traceback" not in err and "hunter2" not in err and len(err.splitlines()) <= 3
    with Store() as store:
        assert list_runs(store) == []


def test_an_unreachable_vllm_gives_a_short_message_and_debug_adds_the_traceback(cli):
    with refusing() as url:
        code, _, err = cli("train", "tic-tac-toe", "--vllm-url", url, "-o", "constrain=false")
        assert code == 1 and f"Cannot reach vLLM at {url}" in err and len(err.splitlines()) == 2
        assert "Traceback" in cli("train", "tic-tac-toe", "--vllm-url", url, "--debug")[2]


def test_train_prints_one_json_document_and_its_progress_on_stderr(cli, tiny_model):
    code, out, err = cli("train", "tic-tac-toe", "--model", tiny_model, "--steps", 2, *SMALL, "--json")
    result = json.loads(out)
    assert (code, result["run"], result["steps"], set(result["tokens"])) == (0, "tic-tac-toe-1", 2, {"flat", "tree"})
    assert set(result["before"]["metrics"]) == set(result["after"]["metrics"]) == {"win", "draw", "illegal", "score"}
    assert result["logprob_gap"] < 1e-4 and (Path(result["adapter"]) / "adapter_config.json").exists()
    assert "step 2/2" in err and "ETA" in err


def test_the_command_that_train_suggests_next_works(cli, tiny_model):
    out = cli("train", "tic-tac-toe", "--model", tiny_model, "--steps", 1, "--set", "opponent=perfect", *SMALL)[1]
    assert "before" in out and "after" in out
    code, out, _ = cli(*out.partition("Train on:")[2].splitlines()[0].split()[1:], "--json")
    assert (code, json.loads(out)["steps"]) == (0, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_reads_as_editors_save_it_and_flags_override_it(cli, tiny_model, tmp_path, encoding):
    text = 'Steps = 5\r\n\r\nlora-rank = 2\r\n[env]\r\nopponent = "perfect"\r\nfirst = "model"\r\n'
    (tmp_path / "run.toml").write_bytes(text.encode(encoding))
    flags = ("--model", tiny_model, "--steps", 0, "--set", "first=opponent", *SMALL)
    assert cli("train", "tic-tac-toe", "--config", tmp_path / "run.toml", *flags)[0] == 0
    with Store() as store:
        config = list_runs(store)[0].config
    assert (config["steps"], config["lora_rank"], config["max_tokens"]) == (0, 2, 2)
    assert config["env"] == {"opponent": "perfect", "first": "opponent", "history": False, "board": "lists"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stpes = 3", "run.toml: unknown setting 'stpes'. Did you mean 'steps'?"),
        ("steps = 3\nloss = dapo", "line 2"),
        ("steps = 3\nSteps = 4", "the same setting"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("#" * 2_000_000, "over the limit", id="huge"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_cause(cli, tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    code, _, err = cli("train", "tic-tac-toe", "--config", tmp_path / "run.toml")
    assert code == 2 and cause in err


@pytest.mark.slow
def test_ctrl_c_leaves_a_checkpoint_that_resume_continues(cli, tiny_model):
    command = [sys.executable, "-m", "envhub", "train", "tic-tac-toe", "--model", tiny_model, "--steps", "100000"]
    # A shell's background job ignores SIGINT, and its children inherit that.
    with subprocess.Popen(
        [*command, *map(str, SMALL)],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(line.split()[:2] == ["step", "2/100000"] for line in process.stderr)
        process.send_signal(signal.SIGINT)
        err = process.stderr.read()
    assert process.returncode == 130 and "--run tic-tac-toe-1 --resume" in err and "Traceback" not in err, err
    saved = int(err.partition("Step ")[2].split()[0])
    code, _, err = cli("train", "tic-tac-toe", "--resume", "--steps", saved + 2)
    assert code == 0 and f"from step {saved}" in err
    with Store() as store:
        assert list(RunLog(store, "tic-tac-toe-1").steps()) == list(range(1, saved + 3))


def test_set_reads_json_only_where_nothing_is_lost():
    pairs = ["a=1", "b=1.10", "c=False", "d.e=[1, 2]", "f=x=y", "g=null"]
    assert assignments(pairs, "--set") == {"a": 1, "b": "1.10", "c": False, "d": {"e": [1, 2]}, "f": "x=y", "g": None}


def test_escape_sequences_are_spelled_out():
    assert printable("a\x1b[2J\rb\n") == "a\\x1b[2J\\rb\n"


def test_ctrl_c_that_makes_a_lock_raise_is_still_an_interruption(cli, monkeypatch):
    def interrupted(arguments):
        try:
            raise KeyboardInterrupt
        finally:
            error = RuntimeError("release unlocked lock")
            error.add_note("Step 2 is saved.")
            raise error

    monkeypatch.setattr("envhub.cli.app._dispatch", interrupted)
    assert cli("list") == (130, "", "Interrupted.\nStep 2 is saved.\n")
