"""The HTTP calls to a vLLM server. It imports no torch, so that a wrong address fails at once."""

import asyncio
import json
import os
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from envhub.errors import EnvhubError, redact
from envhub.sdk.awaiting import wait_for
from envhub_trainer.sampling.sampler import Cancelled

_START_HINT = (
    "Start it as in `VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve Qwen/Qwen3-4B-Instruct-2507 --enable-lora "
    "--host 127.0.0.1 --max-model-len 16384 --enable-auto-tool-choice --tool-call-parser hermes`, with your model and "
    "its parsers."
)
_ATTEMPTS = 3
_POLL_SECONDS = 0.2
# vLLM fills what is left out from the model's generation config, so every request sends all of these.
_DEFAULTS = {
    **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "return_token_ids": True, "logprobs": 0},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
}


class VllmError(EnvhubError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(VllmError):
    """The server is down, hung or broken. It may come back."""


class VllmClient:
    def __init__(self, url: str, timeout: float = 600.0) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY", "").strip()
        self._settings: dict[str, Any] = {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(timeout, connect=5),
            # vLLM closes idle connections after 5 seconds.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=2),
            "verify": ssl.create_default_context(),
            "trust_env": httpx.URL(self.url).host not in ("localhost", "127.0.0.1", "::1"),
        }
        self._http = httpx.Client(**self._settings)
        try:
            base = next(model for model in self._json("GET", "/v1/models", timeout=10)["data"] if not model["parent"])
            self.base_name: str = base["id"]
            self.base_source: str = base["root"]
            self.max_context = int(base["max_model_len"])
        except (KeyError, TypeError, StopIteration) as error:
            self.close()
            raise VllmError(f"The server at {self.url} does not answer as vLLM does. {_START_HINT}") from error
        except VllmError:
            self.close()
            raise

    def complete(
        self, model: str, prompts: list[list[int]], cancelled: threading.Event | None = None, **options: Any
    ) -> list[dict[str, Any]]:
        """Return a choice for each prompt."""
        body = {"model": model, "prompt": prompts[0] if len(prompts) == 1 else prompts, **_DEFAULTS, **options}
        answer = self._json("POST", "/v1/completions", json=body, cancelled=cancelled)
        if not isinstance(answer, dict) or len(choices := answer.get("choices") or ()) != len(prompts):
            raise VllmError(f"vLLM at {self.url} answered with no choices.")
        if any(choice.get("finish_reason") == "abort" for choice in choices):
            raise Unreachable(f"vLLM at {self.url} aborted a request.")
        return sorted(choices, key=lambda choice: choice.get("index", 0))

    def stream(
        self,
        model: str,
        prompt: list[int],
        on_part: Callable[[dict[str, Any]], None],
        cancelled: threading.Event | None = None,
        **options: Any,
    ) -> None:
        """Pass on each part of one prompt's choice, as it comes."""
        reasons = []

        def read(line: str) -> None:
            if not line.startswith("data: {"):
                return
            if "error" in (event := json.loads(line.removeprefix("data: "))):
                raise Unreachable(f"vLLM at {self.url} failed in a reply: {redact(str(event['error']))[:400]}")
            for part in event["choices"]:
                reasons.append(part.get("finish_reason"))
                on_part(part)

        body = {"model": model, "prompt": prompt, "stream": True, **_DEFAULTS, **options}
        self._send("POST", "/v1/completions", attempts=1, json=body, cancelled=cancelled, on_line=read)
        if not any(reasons) or "abort" in reasons:
            raise Unreachable(f"vLLM at {self.url} aborted a request.")

    def logprobs(self, model: str, ids: list[int]) -> list[float]:
        """The log-probability of each token after the first, at temperature 1. There may be up to 128."""
        # `prompt_logprobs` would take one prompt, but batched with other LoRA requests it kills vLLM 0.32's engine.
        asked: dict[str, Any] = {"logprob_token_ids": sorted(set(ids[1:])), "return_tokens_as_token_ids": True}
        choices = self.complete(
            model, [ids[:end] for end in range(1, len(ids))], max_tokens=1, temperature=1.0, **asked
        )
        try:
            scored = zip(ids[1:], choices, strict=True)
            return [float(choice["logprobs"]["top_logprobs"][0][f"token_id:{token}"]) for token, choice in scored]
        except (LookupError, TypeError, ValueError) as error:
            cause = "ignores logprob_token_ids, so its adapter cannot be checked"
            raise VllmError(f"vLLM at {self.url} {cause}. Upgrade it to 0.32 or later.") from error

    def load_adapter(self, name: str, folder: Path) -> None:
        try:
            self._send("POST", "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})
        except VllmError as error:
            if error.status is None or (error.status >= 500 and not self.is_healthy()):
                raise Unreachable(str(error)) from error
            if "already been loaded" not in str(error):  # Names are unique, so that was this call's lost attempt.
                raise VllmError(
                    f"{error}\nThe server needs --enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, a "
                    f"--max-lora-rank of at least lora_rank, and to see {folder} at that same path."
                ) from error

    def unload_adapter(self, name: str) -> None:
        with suppress(VllmError):  # A leftover adapter does no harm, and the server may be gone.
            self._send("POST", "/v1/unload_lora_adapter", json={"lora_name": name}, timeout=10)

    def sleep(self) -> None:
        """Move the weights to the host's memory, and give up the GPU's. Requests under way are aborted."""
        self._send("POST", "/sleep", params={"level": 1})

    def wake(self) -> None:
        self._send("POST", "/wake_up")

    def is_healthy(self) -> bool:
        try:
            self._send("GET", "/health", attempts=1, timeout=5)
        except VllmError:
            return False
        return True

    def close(self) -> None:
        self._http.close()

    def _json(self, method: str, route: str, **options: Any) -> Any:
        try:
            return self._send(method, route, **options).json()
        except ValueError as error:
            raise VllmError(f"The server at {self.url} does not answer as vLLM does. {_START_HINT}") from error

    def _request(
        self,
        method: str,
        route: str,
        cancelled: threading.Event | None = None,
        on_line: Callable[[str], None] | None = None,
        **options: Any,
    ) -> httpx.Response:
        """Send a request, and hang up once it is `cancelled`, which is how vLLM is told to stop."""
        if cancelled is None and on_line is None:
            return self._http.request(method, route, **options)

        async def read(http: httpx.AsyncClient) -> httpx.Response:
            async with http.stream(method, route, **options) as response:
                if on_line and response.is_success:
                    async for line in response.aiter_lines():
                        on_line(line)
                else:
                    await response.aread()
                return response

        async def unless_cancelled() -> httpx.Response:
            async with httpx.AsyncClient(**self._settings) as http:
                answer = asyncio.ensure_future(read(http))
                while not answer.done() and not (cancelled and cancelled.is_set()):
                    await asyncio.wait([answer], timeout=_POLL_SECONDS)
                if answer.cancel():
                    await asyncio.wait([answer])
                    raise Cancelled
                return answer.result()

        return wait_for(unless_cancelled())

    def _send(self, method: str, route: str, attempts: int = _ATTEMPTS, **options: Any) -> httpx.Response:
        try:
            response = self._request(method, route, **options)
        except httpx.TransportError as error:
            if attempts > 1 and not isinstance(error, httpx.TimeoutException):
                return self._send(method, route, attempts - 1, **options)
            reason = redact(str(error)) or type(error).__name__
            raise Unreachable(f"Cannot reach vLLM at {self.url}: {reason}.\n{_START_HINT}") from error
        if response.status_code in (401, 403):
            raise VllmError(f"vLLM at {self.url} refused the key. Put its --api-key in VLLM_API_KEY.")
        if not response.is_success:
            text = " ".join(redact(response.text).split())[:400]
            status = response.status_code
            kind = Unreachable if status >= 500 and route != "/v1/load_lora_adapter" else VllmError
            raise kind(f"vLLM at {self.url} answered {status} to {route}: {text}", status)
        return response
