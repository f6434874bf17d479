"""A checkpoint's place in its run."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from envhub.errors import EnvhubError, describe, newer_format

FORMAT = 1
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


@dataclass(frozen=True)
class Position:
    """Beside the weights and the optimizer, all that the next step depends on. Seeds derive from the step."""

    step: int = 0
    tasks_drawn: int = 0
    solved: dict[str, int] = field(default_factory=dict)
    """The curriculum's memory."""

    def write(self, checkpoint: Path) -> None:
        (staged := checkpoint / "position.partial").write_text(json.dumps({"format": FORMAT, **asdict(self)}))
        staged.replace(checkpoint / "position.json")

    @classmethod
    def read(cls, checkpoint: Path) -> "Position":
        try:
            fields = json.loads((checkpoint / "position.json").read_text())
            if (found := fields.pop("format")) > FORMAT:
                raise newer_format(f"The checkpoint {checkpoint}", found, FORMAT)
            return cls(**fields)
        except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise damaged(checkpoint, error) from error


def damaged(checkpoint: Path, error: Exception) -> EnvhubError:
    cause = describe(error).splitlines()[0][:200]
    return EnvhubError(f"The checkpoint {checkpoint} is damaged ({cause}). Delete it to resume from the one before.")
