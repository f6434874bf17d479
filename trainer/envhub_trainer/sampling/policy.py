"""A renderer and a sampler, as a policy."""

from dataclasses import dataclass

from envhub.errors import ContextOverflow, InfrastructureError, InputError
from envhub.rollout.policy import Turn
from envhub.sdk.trajectory import Call, Usage
from envhub_trainer.sampling.sampler import Request, Sampler
from envhub_trainer.tokens.renderer import Renderer


@dataclass(frozen=True)
class ModelPolicy:
    renderer: Renderer
    sampler: Sampler
    temperature: float
    max_tokens: int
    max_context: int | None = None

    def __call__(self, turn: Turn) -> Call:
        seen = turn.observation
        if seen.tool_choice not in (None, "auto", "none"):
            raise InputError("The trainer cannot force a tool call. Set the observation's tool_choice to auto or none.")
        if seen.response_format not in (None, {"type": "text"}):
            raise InputError("The trainer cannot enforce a response_format. Ask for it in the prompt, and reward it.")
        try:
            prompt = self.renderer.prompt(seen, turn.earlier)
        except InputError as error:
            if not turn.earlier:
                raise
            raise InfrastructureError(str(error)) from error  # One odd conversation must not end the run.
        context = min(self.max_context or self.sampler.max_context, self.sampler.max_context)
        if len(prompt.ids) >= context:
            raise ContextOverflow(f"The prompt has {len(prompt.ids)} tokens, and the context holds {context}.")
        limit = min(seen.max_tokens or self.max_tokens, self.max_tokens, context - len(prompt.ids))
        stop_ids = self.renderer.stop_ids
        tokens = self.sampler.sample(Request(prompt.ids, limit, self.temperature, turn.seed, stop_ids, seen.stop))
        reply = self.renderer.reply(seen, prompt, tokens.sampled)
        cut_off = len(tokens.sampled) >= limit and tokens.sampled[-1] not in stop_ids
        return Call(seen, reply, tokens, Usage(len(tokens.prompt), len(tokens.sampled)), cut_off)
