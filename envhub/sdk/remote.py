"""A model that an environment itself calls, such as a judge or a simulated user."""

import os
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from envhub.validation import plain_url

if TYPE_CHECKING:
    from envhub.sdk.endpoint import Completion, Endpoint


class RemoteModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str | None = Field(default=None, min_length=1)
    """A name, or NAME@URL as in `envhub eval`."""
    base_url: str | None = None
    """By default `OPENAI_BASE_URL`, or OpenAI."""
    api_key_env: str = Field(default="OPENAI_API_KEY", pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The name of the environment variable that holds the key."""
    timeout: float = Field(default=120.0, gt=0, le=86_400)
    retries: int = Field(default=8, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _at_url(cls, given: Any) -> Any:
        given = {"model": given} if isinstance(given, str) else given
        at_url = isinstance(given, dict) and re.fullmatch(r"(.+?)@(https?://.*)", str(given.get("model")).strip())
        return given | {"model": at_url[1], "base_url": at_url[2]} if at_url else given

    @field_validator("base_url")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        return url and plain_url(url)

    @property
    def identity(self) -> str | None:
        """What decides its answers, for a result's fingerprint. None if it has no part in one."""
        raise NotImplementedError

    @property
    def url(self) -> str:
        from envhub.sdk.endpoint import default_base_url

        return plain_url(self.base_url or default_base_url())

    def _complete(self, request: dict[str, Any]) -> "Completion":
        return _endpoint(self, self.url, os.environ.get(self.api_key_env)).chat(request)

    def _chat(self, request: dict[str, Any]) -> str:
        return self._complete(request).message.text


@lru_cache(maxsize=32)
def _endpoint(remote: RemoteModel, url: str, key: str | None) -> "Endpoint":
    from envhub.sdk.endpoint import Endpoint

    return Endpoint(str(remote.model), url, remote.api_key_env, remote.timeout, remote.retries)
