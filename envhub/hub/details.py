"""What there is to tell a user about an environment."""

from contextlib import closing
from typing import Any

from pydantic import BaseModel

from envhub.errors import EnvhubError
from envhub.hub.catalogue import find
from envhub.hub.install import missing_dependencies
from envhub.hub.manifest import Manifest


def listing(manifest: Manifest) -> dict[str, Any]:
    """From the manifest alone, with none of the plugin's code run."""
    try:
        status = "not installed" if missing_dependencies(manifest) else "ready"
    except EnvhubError:
        status = "incompatible"
    return {**manifest.model_dump(mode="json", include={"name", "version", "summary", "tags"}), "status": status}


def details(name: str) -> dict[str, Any]:
    """The listing and, if it is installed, what the environment says of itself."""
    from envhub.hub.loading import load, make
    from envhub.rollout.policy import players
    from envhub.sdk.env import task_set
    from envhub.sdk.tasks import SPLITS

    manifest = find(name)
    facts = listing(manifest)
    if facts["status"] == "not installed" and not manifest.path:
        return facts
    manifest, kind = load(name)
    facts = listing(manifest)
    settings = _settings(kind.Config)
    facts |= {"settings": settings, "players": players(kind), "recommended": dict(kind.recommended)}
    if any(setting["required"] for setting in settings.values()):
        return facts | {"tasks": {}, "max_turns": kind.max_turns, "replay": kind.replay}
    with closing(make(name)) as env:
        tasks = {split: task_set(env).count(split) for split in SPLITS}
        return facts | {"tasks": tasks, "max_turns": env.max_turns, "replay": env.replay}


def _settings(config: type[BaseModel]) -> dict[str, dict[str, Any]]:
    schema = config.model_json_schema()
    return {
        key: {
            "required": key in schema.get("required", ()),
            "default": setting.get("default"),
            "values": " | ".join(_values(option) for option in setting.get("anyOf", [setting])),
            "about": setting.get("description", ""),
        }
        for key, setting in schema["properties"].items()
    }


def _values(schema: dict[str, Any]) -> str:
    return " | ".join(map(str, schema["enum"])) if "enum" in schema else str(schema.get("type", "object"))
