"""The Kubernetes API, for objects as plain dicts."""

import json
import os
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote

import tenacity
import urllib3
import yaml

from tesferry.errors import ClusterError
from tesferry.process.cancellation import CancelToken
from tesferry.v1.failure_pb2 import Reason
from tesferry_kube import refusals

Object = dict[str, Any]
Labels = Mapping[str, str]

_TIMEOUT = 60  # Longer than any watch, which may be silent throughout.
_PAGE = 100
_FIRST_BACKOFF_SECONDS = 0.5
_REASONS: dict[int, Reason.ValueType] = {
    HTTPStatus.UNAUTHORIZED: Reason.REASON_ACCESS_DENIED,
    HTTPStatus.FORBIDDEN: Reason.REASON_ACCESS_DENIED,
    HTTPStatus.NOT_FOUND: Reason.REASON_NOT_FOUND,
    HTTPStatus.CONFLICT: Reason.REASON_CONFLICT,
    HTTPStatus.TOO_MANY_REQUESTS: Reason.REASON_UNAVAILABLE,
}
_REMEDIES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: ". Renew the kubeconfig's credentials, or the Pod's token.",
    HTTPStatus.FORBIDDEN: ". Check the namespace's roles, quotas and Pod security level.",
}


class QuotaError(ClusterError):
    """A quota has no room for an object now, and may have later."""

    def __init__(self, cause: str) -> None:
        super().__init__(Reason.REASON_NO_SPACE, cause, retryable=True)


class _Resource(NamedTuple):
    group: str
    plural: str
    namespaced: bool = True


RESOURCES = {
    "ConfigMap": _Resource("", "configmaps"),
    "Event": _Resource("", "events"),
    "Job": _Resource("batch", "jobs"),
    "PersistentVolume": _Resource("", "persistentvolumes", namespaced=False),
    "PersistentVolumeClaim": _Resource("", "persistentvolumeclaims"),
    "Pod": _Resource("", "pods"),
    "Secret": _Resource("", "secrets"),
    "SelfSubjectAccessReview": _Resource(
        "authorization.k8s.io", "selfsubjectaccessreviews", namespaced=False
    ),
}


class Api:
    """One namespace of the cluster that KUBECONFIG names, else the Pod's own, else kubectl's.

    Every failure is a ClusterError. One that may pass is first tried for `patience` seconds.
    """

    def __init__(self, namespace: str, *, patience: float = 5) -> None:
        import kubernetes  # Slow to import, and planning alone never needs it.

        self.namespace = namespace
        self._patience = patience
        self._refusal: Any = kubernetes.client.ApiException
        configuration = kubernetes.client.Configuration()
        configuration.connection_pool_maxsize = 64
        loaders: Any = kubernetes.config
        kubeconfig = os.environ.get("KUBECONFIG")
        try:
            if not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
                loaders.load_incluster_config(configuration)
            else:
                path = kubeconfig or "~/.kube/config"
                loaders.load_kube_config(path, client_configuration=configuration)
        except (loaders.ConfigException, yaml.YAMLError):
            raise ClusterError(
                Reason.REASON_NOT_CONFIGURED,
                "no Kubernetes cluster is configured. Set KUBECONFIG to a valid kubeconfig, or run "
                "in a Pod that has a service-account token.",
            ) from None
        dynamic: Any = kubernetes.dynamic
        # The few resources that tasks use are listed above, so nothing needs discovering.
        self._client = dynamic.DynamicClient(
            kubernetes.client.ApiClient(configuration), discoverer=lambda *_: None
        )

    def close(self) -> None:
        self._client.client.close()

    def get(self, kind: str, name: str) -> Object | None:
        with tolerating(Reason.REASON_NOT_FOUND):
            return self._call("get", kind, name)
        return None

    def create(self, manifest: Object) -> Object | None:
        """The new object, or None if its name is taken."""
        with tolerating(Reason.REASON_CONFLICT):
            query = [("fieldValidation", "Strict")]
            return self._call("post", manifest["kind"], body=manifest, query_params=query)
        return None

    def replace(self, changed: Object) -> Object | None:
        """The stored object, or None if it was changed or deleted since it was read."""
        with tolerating(Reason.REASON_CONFLICT, Reason.REASON_NOT_FOUND):
            return self._call("put", changed["kind"], changed["metadata"]["name"], body=changed)
        return None

    def delete(self, kind: str, metadata: Object) -> None:
        """Delete this very object, never a later one of its name. Already gone is no error."""
        options = {"preconditions": {"uid": metadata["uid"]}}
        with tolerating(Reason.REASON_CONFLICT, Reason.REASON_NOT_FOUND):
            self._call("delete", kind, metadata["name"], body=options)

    def delete_all(self, kind: str, labels: Labels) -> None:
        options = {"propagationPolicy": "Background"}
        self._call("delete", kind, body=options, label_selector=_selector(labels))

    def page(
        self,
        kind: str,
        labels: Labels,
        size: int = 0,
        token: str = "",
        fields: Labels | None = None,
    ) -> tuple[list[Object], str]:
        """Some objects, and the token for the next ones if there are more."""
        page = self._call(
            "get",
            kind,
            label_selector=_selector(labels),
            field_selector=_selector(fields or {}),
            limit=min(size or _PAGE, _PAGE),
            _continue=token,
        )
        items = [item | {"kind": kind} for item in page["items"]]
        return items, page["metadata"].get("continue", "")

    def all(self, kind: str, labels: Labels, fields: Labels | None = None) -> Iterator[Object]:
        token = None
        while token != "":
            items, token = self.page(kind, labels, token=token or "", fields=fields)
            yield from items

    def follow(
        self, kind: str, name: str, every: int, cancel: CancelToken | None = None
    ) -> Iterator[Object | None]:
        """An object, or None while there is none: now, at each change, and `every` few seconds.

        A watch that fails or ends early is opened again after an exponential back-off.
        """
        cancel = cancel or CancelToken()
        backoff = _FIRST_BACKOFF_SECONDS
        while True:
            yield self.get(kind, name)
            opened = time.monotonic()
            with tolerating(Reason.REASON_UNAVAILABLE):
                yield from self._watch(kind, name, every, cancel)
            cancel.check()
            if time.monotonic() - opened >= every / 2:
                backoff = _FIRST_BACKOFF_SECONDS
            else:
                cancel.sleep(random.uniform(backoff / 2, backoff))
                backoff = min(2 * backoff, every)

    def _watch(
        self, kind: str, name: str, seconds: int, cancel: CancelToken
    ) -> Iterator[Object | None]:
        options = {"field_selector": _selector({"metadata.name": name}), "timeout_seconds": seconds}
        with (
            self._translated(kind),
            closing(self._send("get", kind, "", watch=True, **options)) as lines,
            cancel.on_cancel(lambda: _interrupt(lines)),
        ):
            for event in map(json.loads, lines):
                if event["type"] != "ERROR":
                    yield event["object"]
                if event["type"] == "DELETED":
                    yield None

    def _call(self, method: str, kind: str, name: str = "", **options: object) -> Object:
        @tenacity.retry(
            retry=tenacity.retry_if_exception(
                lambda error: (
                    isinstance(error, ClusterError) and error.reason == Reason.REASON_UNAVAILABLE
                )
            ),
            wait=tenacity.wait_random_exponential(0.2, max=5),
            stop=tenacity.stop_after_delay(self._patience),
            reraise=True,
        )
        def attempt() -> Object:
            with self._translated(kind):
                answer: Object = json.loads(self._send(method, kind, name, **options).data)
                return answer

        return attempt()

    def _send(self, method: str, kind: str, name: str = "", **options: object) -> Any:
        group, plural, namespaced = RESOURCES[kind]
        path = f"/apis/{group}/v1" if group else "/api/v1"
        path += f"/namespaces/{self.namespace}/{plural}" if namespaced else f"/{plural}"
        path += f"/{quote(name, safe='')}" if name else ""
        return self._client.request(
            method, path, serialize=False, _request_timeout=(_TIMEOUT, _TIMEOUT), **options
        )

    @contextmanager
    def _translated(self, kind: str) -> Iterator[None]:
        try:
            yield
        except self._refusal as error:
            if 400 <= error.status < 500:
                reason = _REASONS.get(error.status, Reason.REASON_REJECTED)
            else:
                reason = Reason.REASON_UNAVAILABLE
            answer = error.summary() if error.body else error.reason
            if error.status == HTTPStatus.FORBIDDEN and refusals.is_quota_wait(answer):
                raise QuotaError(refusals.without_name(answer)) from None
            remedy = _REMEDIES.get(error.status, "")
            raise ClusterError(reason, f"Kubernetes refused a {kind}: {answer}{remedy}") from None
        except urllib3.exceptions.HTTPError as error:
            raise ClusterError(
                Reason.REASON_UNAVAILABLE,
                f"Kubernetes at {self._client.configuration.host} did not answer "
                f"({type(error).__name__}). Check that it can be reached.",
            ) from None


def _interrupt(response: urllib3.HTTPResponse) -> None:
    with suppress(OSError, RuntimeError, ValueError):  # It has just ended by itself.
        response.shutdown()


def _selector(labels: Labels) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


@contextmanager
def tolerating(*expected: Reason.ValueType) -> Iterator[None]:
    """Go on after a ClusterError that has one of these reasons."""
    try:
        yield
    except ClusterError as error:
        if error.reason not in expected:
            raise
