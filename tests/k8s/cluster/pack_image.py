"""Print a folder as a one-layer image archive: pack_image.py NAME ROOTFS [ENTRYPOINT...]."""

import hashlib
import io
import json
import sys
import tarfile
import tempfile

name, rootfs, *entrypoint = sys.argv[1:]
with tempfile.NamedTemporaryFile() as layer:
    with tarfile.open(fileobj=layer, mode="w") as tree:
        tree.add(rootfs, arcname=".")
    layer.seek(0)
    digest = hashlib.file_digest(layer, "sha256").hexdigest()
    documents = {
        "config.json": {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], "Entrypoint": entrypoint},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        },
        "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}],
    }
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        archive.add(layer.name, arcname="layer.tar")
        for filename, document in documents.items():
            body = json.dumps(document).encode()
            entry = tarfile.TarInfo(filename)
            entry.size = len(body)
            archive.addfile(entry, io.BytesIO(body))
