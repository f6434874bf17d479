import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from endpoints import refusing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "2"),
}
FLAGS = (
    "--host 127.0.0.1 --dtype float32 --max-model-len 2048 --enable-lora --max-lora-rank 16 --enforce-eager "
    "--generation-config vllm --logprobs-mode processed_logprobs --structured-outputs-config.backend guidance"
)


@pytest.fixture(scope="session")
def vllm_command():
    """Starts a real vLLM, from the venv that `scripts/test --slow` makes."""
    python = Path(os.environ.get("ENVHUB_TEST_VLLM_PYTHON", Path(__file__).parents[2] / ".venv-vllm/bin/python"))
    assert python.exists(), "There is no vLLM to test against. Run scripts/test --slow, which installs it."
    return [str(python), "-m", "vllm.entrypoints.openai.api_server"]


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """A random model with the narrowest heads that vLLM takes."""
    import tiny

    folder = tmp_path_factory.mktemp("small-model")
    tiny.model("llama", hidden_size=128, intermediate_size=128, head_dim=32, initializer_range=0.05).save_pretrained(
        folder
    )
    tiny.tokenizer("smollm2").save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def vllm_url(vllm_command, tmp_path_factory):
    with _vllm([*vllm_command, "--model", MODEL, *FLAGS.split()], tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture(scope="session")
def small_vllm_url(vllm_command, small_model, tmp_path_factory):
    with _vllm([*vllm_command, "--model", small_model, *FLAGS.split()], tmp_path_factory.mktemp("vllm")) as url:
        yield url


@pytest.fixture
def start_vllm(vllm_command, tmp_path):
    return lambda *flags: _vllm([*vllm_command, *flags], tmp_path)


@contextmanager
def _vllm(command, folder):
    log = folder / "server.log"
    with refusing() as url:
        port = url.rpartition(":")[2]
    command = [*command, "--port", port]
    with log.open("w") as out:
        server = subprocess.Popen(command, env=os.environ | SETTINGS, stdout=out, stderr=out, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while not _answers(url):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(1)
        yield url
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
