"""Reading and writing the bodies of Tinker's API, with the `tinker` package's own types."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from envhub.errors import EnvhubError, describe
from envhub.sdk.trajectory import Tokens
from envhub_trainer.learning.datum import NotFinite
from envhub_trainer.server.config import Refusal

PROTOBUF = "application/x-protobuf"
MAX_TARGETS = 4_000_000

_DTYPES: dict[int, str] = {proto.DTYPE_FLOAT32: "<f4", proto.DTYPE_INT64: "<i8", proto.DTYPE_INT32: "<i4"}

Array = NDArray[Any]

log = logging.getLogger(__name__)


class Result(NamedTuple):
    """What `retrieve_future` answers once a request has ended."""

    body: bytes
    media_type: str

    @classmethod
    def of(cls, response: BaseModel) -> Self:
        return cls(response.model_dump_json().encode(), "application/json")

    @classmethod
    def failure(cls, error: BaseException) -> Self:
        if not (is_users := isinstance(error, Refusal | NotFinite)):
            log.warning("A request of Tinker's API failed. %s", describe(error))
        text = str(error) if isinstance(error, EnvhubError) else describe(error)
        body = {"error": text, "category": "user" if is_users else "server"}
        return cls(json.dumps(body).encode(), "application/json")


class LoadWeights(BaseModel):
    """It makes a session's next model, or older clients' `load_state` sends it to a model. No one version has both."""

    model_config = ConfigDict(extra="forbid")

    path: str
    optimizer: bool
    session_id: str = ""
    model_seq_id: int = 0
    model_id: str | None = None
    seq_id: int | None = None
    base_model: str | None = None
    user_metadata: dict[str, Any] | None = None
    optimizer_config: types.OptimizerConfig | None = None
    type: Literal["load_weights"] = "load_weights"


@dataclass(frozen=True)
class ModelLimits:
    vocabulary: int
    context: int

    def check_tokens(self, what: str, ids: Sequence[int]) -> None:
        if not ids:
            raise Refusal(400, f"{what} has no tokens.")
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            raise Refusal(400, f"{what} has a token outside the model's vocabulary, 0 to {self.vocabulary - 1}.")

    def check_input(self, what: str, ids: Sequence[int], spare: int = 0) -> None:
        self.check_tokens(what, ids)
        if len(ids) + spare > self.context:
            raise Refusal(400, f"{what} has {len(ids)} tokens, and the context length is {self.context}.")


@dataclass(frozen=True)
class Example:
    """One of Tinker's data. Each column has the shape [tokens], or [tokens, targets of each]."""

    ids: tuple[int, ...]
    columns: dict[str, Array]


def parse_forward_backward(body: bytes) -> proto.ForwardBackwardRequest:
    request = proto.ForwardBackwardRequest()
    try:
        request.ParseFromString(body)
    except DecodeError:
        raise Refusal(400, "The body is not a ForwardBackwardRequest in protobuf.") from None
    return request


def read_examples(request: proto.ForwardBackwardRequest, columns: Sequence[str], limits: ModelLimits) -> list[Example]:
    """Read the data, each of which must have `target_tokens` and exactly these other `columns`."""
    if not request.data:
        raise Refusal(400, "The request has no data.")
    examples, room, names = [], MAX_TARGETS, ["target_tokens", *columns]
    for index, datum in enumerate(request.data):
        what = f"data[{index}]"
        if any(not chunk.HasField("encoded_text") for chunk in datum.model_input):
            raise Refusal(400, f"{what} has an image or audio. This server takes only tokens.")
        if set(datum.loss_fn_inputs) != set(names):
            given = ", ".join(sorted(datum.loss_fn_inputs))[:200] or "none"
            raise Refusal(400, f"{request.loss_fn} takes the loss_fn_inputs {', '.join(names)}. {what} has {given}.")
        try:
            parts = (np.frombuffer(chunk.encoded_text.tokens, "<i4").tolist() for chunk in datum.model_input)
            limits.check_input(what, ids := tuple(token for part in parts for token in part))
            example = Example(ids, {name: _array(datum.loss_fn_inputs[name], room) for name in names})
        except (ValueError, IndexError) as error:
            raise Refusal(400, f"{what} cannot be read: {error}.") from None
        _check_columns(what, example, limits)
        room -= example.columns["target_tokens"].size
        examples.append(example)
    return examples


def _check_columns(what: str, example: Example, limits: ModelLimits) -> None:
    targets = example.columns["target_tokens"]
    if targets.ndim > 2 or len(targets) != len(example.ids) or targets.dtype.kind != "i":
        raise Refusal(400, f"{what} needs whole target_tokens for each of its {len(example.ids)} tokens.")
    limits.check_tokens(f"{what}'s target_tokens", targets.ravel().tolist())
    for name, column in example.columns.items():
        if column.shape != targets.shape:
            raise Refusal(400, f"{what}'s {name} has the shape {column.shape}, and its target_tokens {targets.shape}.")
        if not np.isfinite(column).all():
            raise Refusal(400, f"{what}'s {name} is not all finite.")


def _array(tensor: proto.Tensor, room: int) -> Array:
    if (dtype := _DTYPES.get(tensor.dtype)) is None:
        raise ValueError("a tensor is neither float32 nor a whole type")
    shape = tuple(tensor.shape) or (len(tensor.dense) // np.dtype(dtype).itemsize,)
    if len(shape) > 2 or min(shape) < 1:
        raise ValueError("a tensor is empty, or has over two dimensions")
    if math.prod(shape) > room:
        raise ValueError(f"a request takes up to {MAX_TARGETS:,} targets")
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(shape)
    sparse, dense = tensor.sparse_csr, np.zeros(shape, dtype)
    values, counts = np.frombuffer(sparse.values, dtype), np.diff(np.frombuffer(sparse.crow_indices, "<i8"))
    if sum(map(abs, counts.tolist())) != len(values):
        raise ValueError("a sparse tensor's rows do not add up to its values")
    dense[np.arange(len(dense)).repeat(counts), np.frombuffer(sparse.col_indices, "<i8")] = values
    return dense


def loss_result(logprobs: Sequence[Array], metrics: dict[str, float]) -> Result:
    output = proto.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=metrics)
    for own in logprobs:
        data = _packed(own, "<f4")
        field = proto.BatchedTensor(
            data=data, offsets=_packed([0, len(data)], "<i8"), dtype=proto.DTYPE_FLOAT32, trailing_shape=own.shape[1:]
        )
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": field})
    return Result(output.SerializeToString(), PROTOBUF)


def sample_result(replies: Sequence[Tokens], stopped: Sequence[bool], prompt_logprobs: Sequence[float]) -> Result:
    response = proto.SampleResponse(prompt_logprobs=_packed(prompt_logprobs, "<f4"))
    for reply, has_stopped in zip(replies, stopped, strict=True):
        response.sequences.add(
            stop_reason=proto.STOP_REASON_STOP if has_stopped else proto.STOP_REASON_LENGTH,
            tokens=_packed(reply.sampled, "<i4"),
            logprobs=_packed(reply.logprobs, "<f4"),
        )
    return Result(response.SerializeToString(), PROTOBUF)


def _packed(values: Sequence[float] | Array, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()
