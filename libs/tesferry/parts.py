"""Messages of any size, as streams of parts that each fit a gRPC message."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain, pairwise
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from tesferry import limits
from tesferry.errors import InvalidError
from tesferry.v1.failure_pb2 import Reason

M = TypeVar("M", bound=Message)

_PART_BYTES = limits.MIB


def split(message: M) -> Iterator[M]:
    """The `slices` of a message that has a `more` field, which is set on all but the last."""
    for part, following in pairwise(chain(slices(message), [None])):
        part.more = following is not None  # type: ignore[union-attr]
        yield cast(M, part)


def merge(parts: Iterable[M]) -> M:
    """The whole message. A stream that is empty, cut short or too large is refused."""
    whole: M | None = None
    more = True
    for part in bounded(parts):
        more = part.more  # type: ignore[attr-defined]
        if whole is None:
            whole = part
        else:
            whole.MergeFrom(part)
    if whole is None or more:
        raise InvalidError(
            Reason.REASON_INVALID_REQUEST,
            "the stream ended before its last part. Send every part, with `more` set on all but "
            "the last.",
        )
    whole.ClearField("more")
    return whole


def bounded(messages: Iterable[M], limit: int = limits.STREAMED_BYTES) -> Iterator[M]:
    """The messages of a stream, until together they pass `limit` bytes."""
    size = 0
    for message in messages:
        size += message.ByteSize()
        if size > limit:
            raise InvalidError(
                Reason.REASON_LIMIT_EXCEEDED,
                f"the stream is larger than {limit // limits.MIB} MiB. Split the task.",
            )
        yield message


def batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Messages or strings, in order, in lists that each fit a gRPC message."""
    batch: list[Any] = []
    size = 0
    for item in items:
        weight = 8 + (item.ByteSize() if isinstance(item, Message) else len(item.encode()))
        if batch and size + weight > _PART_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += weight
    if batch:
        yield batch


def slices(message: M) -> Iterator[M]:
    """Messages that each fit a gRPC message, and that merge back into `message`."""
    make: Any = type(message)
    if message.ByteSize() <= _PART_BYTES:
        yield copy(message)
        return
    for field, value in message.ListFields():
        pieces: Iterable[object]
        if isinstance(value, Message):
            pieces = slices(value)
        elif not field.is_repeated:
            pieces = [value]
        elif field.message_type and field.message_type.GetOptions().map_entry:
            pieces = ({key: item} for key, item in value.items())
        else:
            pieces = batches(value)
        for piece in pieces:
            yield make(**{field.name: piece})
