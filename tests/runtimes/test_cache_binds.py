"""Inputs from the input cache, as executors see them."""

from tests.cache.rig import SIZE, content
from tests.support.commands import shell


def test_an_executor_sees_its_inputs_and_cannot_change_the_cache(tesferry, runtime, moto, tmp_path):
    bucket, cache, genome = moto.new_bucket(), tmp_path / "cache", content("genome")
    settings = {"Directory": str(cache), "MaxGiB": 1, "MinFileMiB": 0.1, "BindPrefixes": ["s3://"]}
    tesferry.config |= {"GenericS3": [bucket.entry()], "Transfer": {"Cache": settings}}
    bucket.put("index/large", content("index"))
    bucket.put("index/small", b"small\n")
    inputs = [
        {"url": bucket.put("genome", genome), "path": "/ref/genome"},
        {"url": bucket.url("index"), "path": "/ref/index", "type": "DIRECTORY"},
    ]
    script = """
        cd $TES_WORK_DIR/ref
        ln -s ../ref/genome ../out/link
        wc -c < index/large
        cat index/small
        chmod +w index/large 2> /dev/null || true
        (echo changed >> index/large) 2> /dev/null && echo private || echo read-only
    """
    outputs = [{"url": bucket.url("copy"), "path": "/out/link"}]

    endings = [
        tesferry.run(runtime, shell(script), inputs=inputs, outputs=outputs) for _ in range(2)
    ]

    kind = "private" if runtime == "process" else "read-only"
    assert [ending.printed for ending in endings] == [[f"{SIZE}\nsmall\n{kind}\n"]] * 2
    assert bucket.get("copy") == genome
    metadata = endings[1].log["metadata"]
    assert (metadata["cache_hits"], metadata["cache_bytes_saved"]) == ("2", str(2 * SIZE))
    assert list(cache.glob("*/tasks/*")) == []
