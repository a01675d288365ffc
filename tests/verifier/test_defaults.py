from tests.support.processes import wait_until


def test_rounds_are_two_seconds_apart_by_default(rig):
    client = rig.replica(PollInterval=None)
    # A replica's first request waits for boto3 to load, which would shorten the gap.
    rig.bucket.put("res/first", b"NEW")
    rig.start(rig.receipt("res/first"), client=client).evidence()
    rig.proxy.requests.clear()
    call = rig.start(rig.receipt(timeout=3600), client=client)
    wait_until(lambda: call.waits)
    rig.bucket.put("res/o", b"NEW")

    assert call.evidence() == ["etag"]
    # A busy machine can delay either request, so the bound is loose and only from below.
    assert rig.heads[1].time - rig.heads[0].time > 1
