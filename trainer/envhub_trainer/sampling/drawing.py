"""From logits to each reply's next token."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from envhub.errors import EnvhubError
from envhub_trainer.sampling.generation import Generation


def draw(logits: Tensor, rows: Sequence[int], jobs: Sequence[Generation]) -> list[tuple[int, float]]:
    """Return a token and its log-probability for each job, from that job's row of `logits`."""
    if not all(job.request.is_trainable for job in jobs):
        logits = torch.stack([_reshaped(logits[row], job) for row, job in zip(rows, jobs, strict=True)])
        rows = range(len(jobs))
    sources = [(row, job.request.temperature) for row, job in zip(rows, jobs, strict=True)]
    return list(zip(*_invert(logits, sources, [job.draws.random() for job in jobs]), strict=True))


def _reshaped(logits: Tensor, job: Generation) -> Tensor:
    """Apply a request's penalties, and then its top-k and top-p, in vLLM's order."""
    request = job.request
    if job.sampled and (request.frequency_penalty or request.presence_penalty):
        counts = Counter(job.sampled)
        logits = logits.clone()
        penalties = [request.presence_penalty + request.frequency_penalty * count for count in counts.values()]
        logits[list(counts)] -= logits.new_tensor(penalties)
    if not request.temperature or (request.top_p == 1 and not request.top_k):
        return logits
    best, tokens = logits.topk(min(request.top_k or len(logits), len(logits)))
    chances = (best / request.temperature).softmax(-1)
    best[1:].masked_fill_(chances.cumsum(-1)[:-1] >= request.top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(0, tokens, best)


def _invert(logits: Tensor, sources: list[tuple[int, float]], uniforms: list[float]) -> tuple[list[int], list[float]]:
    """Each source is a row of `logits` and a temperature.

    Its distribution is inverted at its own uniform number, so a reply does not depend on its batch.
    """
    distinct = {source: index for index, source in enumerate(dict.fromkeys(sources))}
    if list(distinct) != [(row, 1) for row in range(len(logits))]:
        logits = logits[[row for row, _ in distinct]].div_(logits.new_tensor([[heat or 1] for _, heat in distinct]))
    chances = logits.softmax(-1)
    cumulative = chances.cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise EnvhubError("The model's logits are not finite. Lower the learning rate, or use dtype float32.")
    points: list[list[float]] = [[] for _ in distinct]
    rows, columns = [distinct[source] for source in sources], []
    for row, uniform in zip(rows, uniforms, strict=True):
        columns.append(len(points[row]))
        points[row].append(max(uniform, 1e-30))
    most = max(columns) + 1
    padded = logits.new_tensor([own + own[:1] * (most - len(own)) for own in points])
    drawn = torch.searchsorted(cumulative, padded * cumulative[:, -1:])
    if greedy := [row for (_, heat), row in distinct.items() if not heat]:
        drawn[greedy] = logits[greedy].argmax(-1, keepdim=True)
    return drawn[rows, columns].tolist(), chances.gather(1, drawn)[rows, columns].log().tolist()
