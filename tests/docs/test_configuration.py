"""The manual names every config key."""

from collections import Counter

from tesferry.v1.config_pb2 import Config
from tests.support.manual import page


def keys(message=Config.DESCRIPTOR, above=()):
    """The path of every key that holds a value, and not a section."""
    for field in message.fields:
        path = (*above, field.json_name)
        if field.message_type and field.message_type.file == message.file:
            yield from keys(field.message_type, path)
        else:
            yield path


def test_every_key_is_in_the_manual():
    """A key counts as named by any ending of its path that no other key has."""
    spans = [
        span for name in ("configuration", "deployment", "gateway") for span in page(name).spans
    ]
    named = {tuple(span.replace("[]", "").split(".")) for span in spans}
    endings = {path: {path[start:] for start in range(len(path))} for path in keys()}
    counts = Counter(ending for each in endings.values() for ending in each)
    missing = [
        ".".join(path)
        for path, each in endings.items()
        if not any(counts[ending] == 1 for ending in each & named)
    ]
    assert missing == []
