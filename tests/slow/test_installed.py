import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from envhub_trainer.hardware.devices import cpu_has_bfloat16

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m copy"):
        run("git", *command.split(), cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_outside_the_checkout_trains(source, tmp_path):
    (sources := tmp_path / "sources").mkdir()
    venv.create(tmp_path / "venv", symlinks=os.name == "posix")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(sources), cwd=tmp_path)
    shutil.rmtree(sources)
    # The dependencies are borrowed, to save a copy of torch. Their folder's .pth files, and so the checkout, are not.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    code = "import envhub, envhub_trainer, inspect; env = envhub.make('tic-tac-toe')\n"
    code += "print(envhub_trainer.__file__, inspect.getfile(type(env)))"
    assert [Path(file).is_relative_to(packages) for file in run(python, "-c", code, cwd=tmp_path).split()] == [True] * 2
    out = run(tmp_path / "venv/bin/envhub", "train", "tic-tac-toe", "--steps", 2, "-n", 8, "--json", cwd=tmp_path)
    result = json.loads(out)
    assert result["steps"] == 2 and result["logprob_gap"] < (1 if cpu_has_bfloat16() else 1e-3)
