"""Play episodes with the real openenv client, in its venv. They come on stdin as JSON, and their steps go to stdout."""

import json
import sys

from openenv.core import GenericEnvClient

if __name__ == "__main__":
    played = []
    for url, key, seed, actions in json.load(sys.stdin):
        with GenericEnvClient(base_url=url, headers={"Authorization": f"Bearer {key}"}).sync() as client:
            results = [client.reset(seed=seed), *map(client.step, actions)]
            assert client.state()["step_count"] == len(actions)
        played.append([[one.observation["messages"], one.reward, one.done] for one in results])
    json.dump(played, sys.stdout)
