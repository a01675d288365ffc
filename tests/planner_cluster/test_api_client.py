"""The Kubernetes client and its cache, against an API server that misbehaves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice

import pytest

from tesferry import CanceledError, CancelToken, ClusterError
from tesferry.v1.failure_pb2 import Reason
from tesferry_kube import api_errors
from tesferry_kube.api import Api, QuotaError
from tesferry_kube.cache import Cache
from tests.support.clock import FakeClock
from tests.support.kube import eventually


def config_map(name, value="1"):
    return {"kind": "ConfigMap", "metadata": {"name": name}, "data": {"value": value}}


class RecordedSleeps(CancelToken):
    """Notes each pause in place of taking it, and is canceled after a few."""

    def __init__(self, count):
        super().__init__()
        self.pauses, self._count = [], count

    def sleep(self, seconds):
        self.pauses.append(seconds)
        if len(self.pauses) == self._count:
            raise CanceledError


def test_a_watch_that_keeps_failing_is_opened_again_after_growing_pauses(kube, api):
    kube.fail(503, "watch")
    sleeps = RecordedSleeps(7)
    with pytest.raises(CanceledError):
        list(api.follow("ConfigMap", "a", 8, sleeps))
    assert kube.count("watch") == 7
    for pause, longest in zip(sleeps.pauses, (0.5, 1, 2, 4, 8, 8, 8), strict=True):
        assert longest / 2 <= pause <= longest


def test_a_watch_waits_as_long_as_a_429_asks(kube, api):
    kube.fail(429, "watch", retry_after=7)
    sleeps = RecordedSleeps(2)
    with pytest.raises(CanceledError):
        list(api.follow("ConfigMap", "a", 45, sleeps))
    assert sleeps.pauses == [7, 7]


@pytest.mark.parametrize("is_pausing", [False, True])
def test_following_stops_at_a_cancel(kube, api, is_pausing):
    if is_pausing:
        kube.fail(429, "watch", retry_after=30)
    cancel = CancelToken()
    with ThreadPoolExecutor() as pool:
        following = pool.submit(list, api.follow("ConfigMap", "a", 55, cancel))
        eventually(lambda: kube.count("watch"))
        cancel.cancel()
        assert isinstance(following.exception(timeout=25), CanceledError)


def test_following_sees_creation_change_and_deletion_across_an_expired_watch(kube, api):
    values = (each and each["data"]["value"] for each in api.follow("ConfigMap", "a", 1))
    assert next(values) is None
    kube.create(config_map("a"))
    assert next(values) == "1"
    kube.expire()
    kube.patch("ConfigMap", "a", {"data": {"value": "2"}})
    assert "2" in values
    kube.delete("ConfigMap", "a")
    assert None in values
    values.close()


@pytest.mark.parametrize("seen", [1, 2], ids=["before-the-first-watch", "between-two-watches"])
def test_a_slow_follower_sees_the_last_state_of_an_object_that_has_gone(kube, api, seen):
    kube.create(config_map("a"))
    values = (each and each["data"]["value"] for each in api.follow("ConfigMap", "a", 1))
    assert list(islice(values, seen)) == ["1"] * seen
    kube.patch("ConfigMap", "a", {"data": {"value": "evicted"}})
    kube.delete("ConfigMap", "a")
    assert list(islice(values, 3)) == ["evicted", "evicted", None]


@pytest.mark.parametrize("refusals", [0, 1])
def test_following_goes_on_from_a_known_state(kube, api, refusals):
    known = api.create(config_map("a"))
    kube.fail(429, "watch", times=refusals)
    kube.patch("ConfigMap", "a", {"data": {"value": "evicted"}})
    kube.delete("ConfigMap", "a")
    states = islice(api.follow("ConfigMap", "a", 1, known=known), refusals, refusals + 4)
    assert [each and each["data"]["value"] for each in states] == ["1", "evicted", "evicted", None]


@pytest.mark.parametrize(("code", "reason"), [(429, ""), (503, ""), (409, "Conflict")])
def test_a_creation_outlasts_a_busy_server_and_a_race_for_a_quota(kube, api, code, reason):
    kube.fail(code, times=1, reason=reason)
    assert api.create(config_map("a"))
    assert api.create(config_map("a")) is None


def test_a_full_quota_is_retryable_but_is_not_retried(kube, api):
    kube.quota["ConfigMap"] = 0
    with pytest.raises(QuotaError, match=r"^exceeded quota") as refusal:
        api.create(config_map("a"))
    assert (refusal.value.reason, refusal.value.retryable) == (Reason.REASON_NO_SPACE, True)
    assert kube.count() == 1


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("exceeded quota: q, requested: pods=1, used: pods=4, limited: pods=4", "wait"),
        ("exceeded quota: q, requested: pods=1, used: pods=0, limited: pods=0", "wait"),
        ("exceeded quota: q, requested: cpu=1100m, used: cpu=1, limited: cpu=2", "wait"),
        ("status unknown for quota: q, resources: pods", "wait"),
        (
            "exceeded quota: q, requested: cpu=1,memory=2Gi, used: cpu=2,memory=0, "
            "limited: cpu=2,memory=2000Mi",
            "never",
        ),
        ("failed quota: q: must specify limits.cpu for: worker", "never"),
        ('violates PodSecurity "restricted:latest": runAsNonRoot != true', "never"),
        ("maximum cpu usage per Container is 1, but limit is 2", "never"),
        ('admission webhook "policy.example" denied the request: no', "never"),
        ('failed calling webhook "policy.example": connection refused', "unknown"),
        ('error looking up service account a/b: serviceaccount "b" not found', "unknown"),
    ],
)
def test_a_refusal_says_whether_waiting_can_help(message, verdict):
    message = f'Error creating: pods "worker-a-x" is forbidden: {message}'
    assert api_errors.is_quota_wait(message) == (verdict == "wait")
    assert api_errors.is_permanent(message) == (verdict == "never")


def test_a_missing_right_names_its_remedy(kube, api):
    kube.forbidden.add(("get", "Secret"))
    with pytest.raises(ClusterError, match="Check the namespace's roles") as refusal:
        api.get("Secret", "a")
    assert refusal.value.reason == Reason.REASON_ACCESS_DENIED


def test_a_denial_just_after_an_outage_is_waited_out_and_a_later_one_is_not(kube):
    clock = FakeClock()
    with closing(Api("tasks", retry_seconds=0, clock=clock)) as api:
        kube.stop()
        with pytest.raises(ClusterError, match="did not answer"):
            api.get("Secret", "a")
        kube.start()
        kube.forbidden.add(("get", "Secret"))
        for seconds, reason in ((0, Reason.REASON_UNAVAILABLE), (15, Reason.REASON_ACCESS_DENIED)):
            clock.advance(seconds)
            with pytest.raises(ClusterError, match="forbidden") as refusal:
                api.get("Secret", "a")
            assert refusal.value.reason == reason


@contextmanager
def cached(api):
    """A function that gives the values in a running cache of ConfigMaps, by name."""
    cache = Cache(
        "ConfigMap",
        {},
        {},
        convert=lambda found: (found["metadata"]["name"], found["data"]["value"]),
        index=lambda item: item[1],
        on_change=lambda old, new: None,
    )
    cancel = CancelToken()
    thread = threading.Thread(target=cache.run, args=(api, 0.05, lambda *_: None, cancel))
    thread.start()
    try:
        yield lambda: dict(cache.group("1") + cache.group("2"))
    finally:
        cancel.cancel()
        thread.join()


@pytest.mark.parametrize("fault", ["410", "429", "restart"])
def test_a_cache_catches_up_with_what_it_missed(kube, api, fault):
    names = [f"map-{number}" for number in range(150)]
    for name in names:
        kube.create(config_map(name))
    with cached(api) as values:
        eventually(lambda: len(values()) == 150 and kube.count("watch"))
        if fault == "restart":
            kube.stop()
        elif fault == "429":
            kube.fail(429, times=2)
        with kube.changed:
            kube.delete("ConfigMap", names[0])
            kube.patch("ConfigMap", names[1], {"data": {"value": "2"}})
            kube.expire()
        if fault == "restart":
            kube.start()
        eventually(lambda: values() == dict.fromkeys(names[2:], "1") | {names[1]: "2"})


def test_a_cache_lists_once_and_then_only_watches(kube, api):
    with cached(api) as values:
        eventually(lambda: kube.count("watch"))
        kube.create(config_map("a"))
        eventually(lambda: values() == {"a": "1"})
        kube.delete("ConfigMap", "a")
        eventually(lambda: values() == {})
    assert [request.verb for request in kube.requests] == ["list", "watch"]
