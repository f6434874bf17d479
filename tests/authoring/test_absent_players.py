import pytest

import envhub


class Riddle(envhub.Env):
    class Config(envhub.Config):
        solved: bool = True

    def start(self, task):
        return "What has keys but no locks?"

    def respond(self, message):
        return envhub.Step(rewards={"right": message.text == "A piano"}, done=True)

    def expert(self, rng):
        assert self.config.solved
        return "A piano"

    def absent_players(self):
        return [] if self.config.solved else ["expert"]


@pytest.mark.parametrize(("solved", "status"), [(True, "passed"), (False, "skipped")])
def test_the_check_asks_only_for_the_players_that_the_settings_have(solved, status):
    report = envhub.check(Riddle, {"solved": solved}, tasks=2)
    assert report.passed
    assert {finding.rule: finding.status for finding in report.findings}["expert"] == status


def test_an_absent_player_is_refused_before_any_episode():
    with pytest.raises(envhub.InputError, match="has no expert player"):
        envhub.evaluate(lambda: Riddle(solved=False), "expert")
