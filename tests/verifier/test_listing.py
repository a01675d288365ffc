import pytest

from tests.support.processes import wait_until
from tests.support.proxy import answer, edit
from tests.verifier.rig import is_listing

KEYS = [f"res/run {number:03}+é" for number in range(60)]


def listing_of(keys, *, more=False):
    items = "".join(
        f'<Contents><Key>{key}</Key><Size>3</Size><ETag>"listed"</ETag></Contents>' for key in keys
    )
    body = f"<ListBucketResult><IsTruncated>{str(more).lower()}</IsTruncated>{items}"
    return answer(200, body=f"{body}</ListBucketResult>".encode())


def list_with(rig, fault):
    rig.proxy.rule = lambda request: fault if is_listing(request) else None


def paged(keys, size):
    """A rule that lists `keys` in pages of `size`."""

    def rule(request):
        if not is_listing(request):
            return None
        prefix, after = request.query["prefix"], request.query["start-after"]
        rest = sorted(key for key in keys if key.startswith(prefix) and key > after)
        return listing_of(rest[:size], more=len(rest) > size)

    return rule


def test_a_listing_spares_the_heads_of_files_that_are_not_there(rig):
    call = rig.start(*rig.receipts(KEYS), client=rig.replica(PollInterval="0.2s"))
    wait_until(lambda: len(rig.listings) >= 6)
    assert len(rig.heads) <= len(rig.listings)
    rig.put_all(KEYS)
    assert call.evidence() == ["etag"] * len(KEYS)
    assert len({head.path for head in rig.heads}) == len(KEYS)
    assert len(rig.proxy.requests) <= 3 * len(KEYS)
    assert all(each.query["prefix"].startswith("res/") for each in rig.listings)


def test_older_objects_are_not_asked_about_again_until_they_change(rig):
    rig.put_all(KEYS, b"OLD")
    call = rig.start(*rig.receipts(KEYS))
    wait_until(lambda: len(rig.reads) == len(KEYS))
    call.await_rounds(8)
    assert len(rig.heads) <= len(KEYS) + len(rig.listings)
    assert call.verdicts == []
    rig.put_all(KEYS)
    assert call.evidence() == ["etag"] * len(KEYS)
    assert len(rig.reads) == len(KEYS)


@pytest.mark.parametrize(
    "fault",
    [answer(403), answer(501), answer(200, body=b"<html"), listing_of([], more=True)],
    ids=["refused", "not implemented", "garbled", "endless"],
)
def test_heads_take_over_from_a_listing_that_does_not_work(rig, fault):
    rig.put_all(KEYS)
    list_with(rig, fault)
    call = rig.start(*rig.receipts(KEYS), client=rig.replica(PollInterval="3600s"))
    assert call.evidence() == ["etag"] * len(KEYS)
    assert len(rig.heads) == len(KEYS)
    assert len(rig.listings) <= 2
    assert call.result().warnings == []


def test_a_refused_listing_is_tried_ever_more_rarely(rig):
    rig.proxy.rule = lambda request: answer(403 if is_listing(request) else 404)
    rig.start(*rig.receipts(KEYS[:12]), client=rig.replica(PollInterval="0.1s"))
    wait_until(lambda: len(rig.heads) >= 12 * 15)
    assert len(rig.listings) <= 7


def test_a_listing_that_lags_does_not_hold_files_until_their_deadline(rig):
    rig.put_all(KEYS)
    list_with(rig, listing_of([]))
    call = rig.start(*rig.receipts(KEYS, timeout=3600), client=rig.replica(PollInterval="0.3s"))
    assert call.evidence() == ["etag"] * len(KEYS)
    assert len(rig.listings) < 20


def test_every_file_gets_a_head_at_its_deadline_whatever_was_listed(rig):
    rig.put_all(KEYS)
    list_with(rig, listing_of([]))
    client = rig.replica(PollInterval="3600s")
    call = rig.start(*rig.receipts(KEYS, timeout=0.5), client=client)
    assert call.evidence() == ["etag"] * len(KEYS)


def test_a_listed_object_is_no_proof(rig):
    rig.put_all(KEYS[:12])
    rig.proxy.rule = lambda request: edit() if is_listing(request) else answer(404)
    call = rig.start(*rig.receipts(KEYS[:12], timeout=3600))
    wait_until(lambda: len(rig.listings) >= 2 and len(rig.heads) >= 24)
    call.await_rounds(1)
    assert call.verdicts == []
    verification = rig.start(*rig.receipts(KEYS[:12], timeout=0)).result()
    assert verification.outputs == []
    assert len(verification.failures) == 13


def test_foreign_keys_between_two_outputs_are_skipped(rig):
    ours = [f"res/{folder}/{number:02}" for folder in "az" for number in range(15)]
    rig.put_all(ours)
    rig.proxy.rule = paged(ours + [f"res/m/{number}" for number in range(5000)], 100)
    call = rig.start(*rig.receipts(ours), client=rig.replica(PollInterval="3600s"))
    assert call.evidence() == ["etag"] * len(ours)
    assert [each.query["start-after"] for each in rig.listings] == ["res/a/0", "res/z/0"]


def test_listing_stops_where_foreign_keys_make_it_dearer_than_heads(rig):
    ours = [f"res/{number:02}/ours" for number in range(30)]
    rig.put_all(ours)
    rig.proxy.rule = paged(ours + [f"{key}-{n}" for key in ours for n in range(200)], 100)
    call = rig.start(*rig.receipts(ours), client=rig.replica(PollInterval="3600s"))
    assert call.evidence() == ["etag"] * len(ours)
    assert len(rig.listings) == 2


def test_a_listing_goes_on_from_page_to_page(rig):
    keys = [f"res/{number:03}" for number in range(300)]
    rig.proxy.rule = paged([f"{key}-foreign" for key in keys], 100)
    call = rig.start(*rig.receipts(keys), client=rig.replica(PollInterval="3600s"))
    wait_until(lambda: call.waits)
    assert call.waits[0].count == 300
    assert (len(rig.listings), len(rig.heads)) == (3, 2)
