"""What the server says no with."""

from envhub.errors import EnvhubError


class Refusal(EnvhubError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
