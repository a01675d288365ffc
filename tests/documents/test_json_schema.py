"""The config's JSON Schema, as an editor finds it in the package."""

import json
from importlib.resources import files

import pytest
import yaml
from jsonschema import Draft202012Validator

from tests.support.manual import REPOSITORY, blocks

SCHEMA = json.loads(files("tesferry").joinpath("config.schema.json").read_text())
FILES = ("examples/demo/config.yaml", "tests/data/mounted-io.yaml", "tests/documents/funnel.yaml")
EXAMPLES = {name: (REPOSITORY / name).read_text() for name in FILES} | {
    block.place: block.text for block in blocks("config")
}


def complaints(text):
    errors = Draft202012Validator(SCHEMA).iter_errors(yaml.safe_load(text))
    return [f"{error.json_path}: {error.message}" for error in errors]


def test_it_is_a_valid_schema_with_the_protos_comments():
    Draft202012Validator.check_schema(SCHEMA)
    route = SCHEMA["properties"]["GenericS3"]["items"]["properties"]["MountedWrite"]["properties"]
    assert "appear in the bucket" in route["Timeout"]["description"]
    assert [choice.get("const") for choice in route["Verify"]["anyOf"]] == ["content", "size", None]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_valid(name):
    assert complaints(EXAMPLES[name]) == []


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("GenericS4: []", "GenericS4"),
        ("GenericS3: [{MountedWrite: {Timeuot: 45m}}]", "Timeuot"),
        ("GenericS3: [{MountedWrite: {Timeout: soon}}]", "MountedWrite.Timeout"),
        ("GenericS3: {Bucket: lab}", "GenericS3"),
        ("MissingOutputs: ignore", "MissingOutputs"),
        ("Transfer: {Concurrency: 1.5}", "Transfer.Concurrency"),
    ],
)
def test_a_mistake_is_rejected(text, named):
    (complaint,) = complaints(text)
    assert named in complaint
