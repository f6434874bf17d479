"""Train on logs of the email-search expert, and score on the real tools: python benchmarks/tools_from_logs.py

The mail index is deleted once the log is written, so the log is all that training has. Run it again to resume.
"""

import argparse
import json

import envhub
from envhub.evaluation.results import episodes_of
from envhub.statistics import paired_difference
from envhub.store.database import Store
from envhub.store.runs import list_runs
from envhub_trainer import train

REAL = {"index": "synthetic", "max_results": 3, "snippet_words": 0, "page_chars": 300, "unanswerable": 0}
LOGGED = {"episode": "conversation"}
SETTINGS = {"compact": True, "warm_start_epochs": 1, "warm_start_batch_size": 4, "groups": 2, "group_size": 4}
RUN = "tools-from-logs"


def write_log(file, conversations):
    """A line for each request, as a proxy would keep them."""
    episodes = envhub.play("email-search", "expert", env=REAL, split="train", n=conversations)
    with file.open("w", encoding="utf-8") as log:
        for episode in sorted(episodes, key=lambda episode: episode.task):
            for call in episode.calls:
                request = {
                    "messages": [message.to_openai() for message in call.observation.messages],
                    "tools": [tool.to_openai() for tool in call.observation.tools],
                }
                response = {"choices": [{"message": call.reply.to_openai()}]}
                print(json.dumps({"request": request, "response": response}), file=log)


def accuracy_in_the_real_one(model, questions):
    [result] = envhub.evaluate("email-search", model, env=REAL, n=questions, timed=0).results
    low, high = result.scores.success_ci95
    print(f"{result.model}: accuracy {result.metrics['accuracy']:.2f} ({low:.2f} to {high:.2f})", flush=True)
    with Store() as store:
        return [record.trajectory.metrics["accuracy"] for record in episodes_of(store, result.id)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=200, help="In the log. A fifth of them are held out.")
    parser.add_argument("--steps", type=int, default=2, help="The first is the warm start.")
    parser.add_argument("--questions", type=int, default=40, help="Of the real environment's test inboxes.")
    given = parser.parse_args()
    file = envhub.data_folder(RUN) / "expert.jsonl"
    with Store() as store:
        begun = RUN in (run.name for run in list_runs(store))
    if not begun:
        write_log(file, given.conversations)
    index = envhub.make("email-search", **REAL).config.index_file()
    index.unlink()
    trained = train(
        file, env=LOGGED, run=RUN, resume=begun, model=given.model, steps=given.steps, eval_tasks=4, **SETTINGS
    )
    assert not index.exists(), "Training reached the real index."
    print(f"In the log's environment, {trained.after.metrics['unseen']:.2f} of the trained model's calls are unseen.")
    after, before = (accuracy_in_the_real_one(model, given.questions) for model in (f"run:{RUN}", given.model))
    lead = paired_difference(after, before, (0, 1))
    print(f"Paired on {len(after)} questions: {lead.mean:+.2f} ({lead.ci95[0]:+.2f} to {lead.ci95[1]:+.2f})")
