"""The recipes of docs/integrating/integration.md, taken from the page itself."""

import os
import subprocess

import pytest
import yaml

from tests.support.manual import REPOSITORY, page
from tests.support.processes import BIN, background, wait_until


def recipe(kind, marker):
    (text,) = (block.text for block in page("integration").blocks(kind) if marker in block.text)
    return text


def walk(site, script):
    variables = {name.upper(): address for name, address in site.addresses.items()}
    variables |= {"WORKSPACE": str(site.workspace), "BUCKET": site.bucket.name}
    command = ["bash", "-euo", "pipefail", "-c", script]
    return subprocess.call(command, cwd=site.workspace.parent, env=os.environ | variables)


@pytest.mark.real
def test_the_grpcurl_walk_stops_at_a_missing_input_and_else_replaces_an_older_object(site):
    site.bucket.put("results/word", "OLD!")
    script = recipe("sh", "grpcurl")
    missing = '"inputs": [{"path": "/in/none", "url": "s3://$BUCKET/none"}, '
    with site.serving("planner"), site.serving("transfer"), site.serving("verifier"):
        assert walk(site, script.replace('"inputs": [', missing)) == 1
        assert not (site.workspace / "out/word").exists()
        assert walk(site, script) == 0
    assert site.bucket.contents() == {"results/word": b"AHOY"}
    assert not site.workspace.exists()


@pytest.mark.real
def test_the_buf_template_makes_go_stubs(tmp_path):
    (tmp_path / "buf.gen.yaml").write_text(recipe("other", "plugins:"))
    subprocess.run(
        [REPOSITORY / ".tools/bin/buf", "generate", REPOSITORY / "protos"], cwd=tmp_path, check=True
    )
    assert "NewVerifierClient" in (tmp_path / "gen/tesferry/v1/verifier_grpc.pb.go").read_text()


def test_the_sidecars_arguments_serve_on_its_shared_volume(tmp_path_factory):
    root = tmp_path_factory.mktemp("pod")
    pod = yaml.safe_load(recipe("other", "kind: Pod"))["spec"]
    (sidecar,), (worker,) = pod["initContainers"], pod["containers"]
    for mount in sidecar["volumeMounts"]:
        (root / mount["mountPath"][1:]).mkdir(parents=True)
    (root / "etc/tesferry/config.yaml").touch()
    arguments = [argument.replace("/", f"{root}/", 1) for argument in sidecar["args"]]
    (shared,) = worker["volumeMounts"]
    with background(BIN / "tesferry", *arguments):
        assert wait_until((root / shared["mountPath"][1:] / "socket").is_socket)
