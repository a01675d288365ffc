"""Seeded test files, and checks of what became of them."""

import hashlib
import json
import random
import shutil

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def make_files(directory, count, size):
    """Fill a directory with incompressible files, and return their digests by name."""
    directory.mkdir(parents=True)
    generator = random.Random(count)
    for number in range(count):
        with (directory / f"{number:06}.bin").open("wb") as file:
            for start in range(0, size, 16 * MIB):
                file.write(generator.randbytes(min(16 * MIB, size - start)))
    return digests_on_disk(directory)


def digests_on_disk(directory):
    def digest(path):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return {path.name: digest(path) for path in directory.iterdir()}


def expect(found, wanted):
    assert found == wanted, "the bytes that arrived are not the bytes that were sent"


def empty(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)


def save(path, document):
    path.write_text(json.dumps(document))
    return path
