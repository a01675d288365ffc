"""Whatever plan a caller sends, the transfer service neither crashes nor leaves its directories."""

import shutil
from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tesferry import TesferryError
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import StoragePlan
from tesferry_transfer.service import TransferService
from tests.support.ferry import read_tree, write_tree
from tests.support.proxy import answer, fault_proxy
from tests.support.s3 import S3Server
from tests.support.services import client_of, config_of

reusing_the_service = settings(max_examples=100, suppress_health_check=list(HealthCheck))

NAMES = [
    "f",
    "d",
    "f",
    "d",
    "link",
    "secret",
    "..",
    ".",
    "",
    "*",
    "**",
    "{a,..}",
    "%2e%2e",
    "\0",
    "é\n",
    "n" * 300,
]
relative = st.lists(st.sampled_from(NAMES), max_size=3).map("/".join)
plain = st.sampled_from(["/f", "/d", "/d/f", "/link", "/d/link/secret", "/new", "/", "/*", "/**/f"])
paths = st.one_of(plain, plain, plain, plain, relative.map("/{}".format))
starts = st.sampled_from(
    ["/shared/", "file:///shared/", "s3://lab/", "s3://lab/m/", "s3:/", "x:/", "/", ""]
)
urls = st.builds(str.__add__, starts, relative)
numbers = st.sampled_from([0, 1, 2, 2**31 - 1])
# TOP stands for the directory that holds the listed ones, and the secret beside them.
roots = st.sampled_from(["TOP/mount"] * 5 + ["TOP/mount/link", "TOP/mount/f", "TOP/outside", ""])


def some(most=3, **fields):
    return st.lists(st.fixed_dictionaries(fields), max_size=most)


route = {
    "bucket": st.just("lab"),
    "prefix": st.sampled_from(["m/", "m", "", "/", "../"]),
    "root": roots,
}
timeouts = st.sampled_from([60, 60, 60, 0, 2**63 - 1]).map(lambda seconds: {"seconds": seconds})
plans = st.fixed_dictionaries(
    {
        "inputs": some(path=paths, url=urls, type=numbers, index=numbers),
        "outputs": some(path=paths, url=urls, type=numbers, path_prefix=st.just("") | paths),
        "s3_read_mounts": some(1, **route, stage=numbers),
        "s3_write_mounts": some(2, **route, timeout=timeouts, verify=numbers, publish=numbers),
    },
    optional={
        "binds": some(1, path=paths, source=st.builds("{}/{}".format, roots, relative)),
        "directories": st.lists(paths, max_size=2),
        "empty_files": st.lists(paths, max_size=2),
        "missing_outputs": numbers,
        "task_id": st.text(max_size=5),
    },
)
SOUND = {
    "inputs": [{"path": "/in/a", "url": "s3://lab/m/f"}, {"path": "/in/b", "content": "text"}],
    "outputs": [
        {"path": "/d", "url": "s3://lab/m/r"},
        {"path": "/*", "path_prefix": "/", "url": "/shared/r"},
    ],
    "s3_read_mounts": [{"bucket": "lab", "prefix": "m/", "root": "TOP/mount"}],
    "s3_write_mounts": [
        {"bucket": "lab", "prefix": "m/", "root": "TOP/mount", "timeout": {"seconds": 9}}
    ],
    "directories": ["/scratch"],
    "empty_files": ["/log/out"],
}


class Sandbox:
    """A service on a network's terms, with links in each of its directories that lead out."""

    def __init__(self, top, client, endpoint):
        self.top, self._client, self._endpoint = top, client, endpoint

    def plan(self, fields):
        plan = StoragePlan(version=4, **fields)
        for mount in (*plan.s3_read_mounts, *plan.s3_write_mounts):
            mount.endpoint, mount.root = self._endpoint, mount.root.replace("TOP", str(self.top))
        for bind in plan.binds:
            bind.source = bind.source.replace("TOP", str(self.top))
        return plan

    def carry_out(self, plan):
        """Returns the number of receipts."""
        self._furnish()
        receipts = 0
        for call in (self._client.stage, self._client.publish):
            try:
                outcome = call(plan, self.top / "work/task")
            except TesferryError as error:
                outcome = error
            assert Reason.REASON_INTERNAL not in [each.reason for each in outcome.failures]
            with suppress(AttributeError):
                receipts += len(outcome.proof.receipts)
        assert sorted(path.name for path in self.top.iterdir()) == [
            "mount",
            "outside",
            "share",
            "work",
        ]
        assert [path.name for path in (self.top / "work").iterdir()] == ["task"]
        assert [path.name for path in (self.top / "outside").iterdir()] == ["secret"]
        holders = [name for name, data in read_tree(self.top).items() if data == b"secret"]
        assert holders == ["outside/secret"]
        return receipts

    def _furnish(self):
        shutil.rmtree(self.top)
        write_tree(self.top, {"outside/secret": b"secret"})
        for name in ("work/task", "mount", "share"):
            write_tree(self.top / name, {"f": b"1", "d/f": b"2"})
            (self.top / name / "link").symlink_to(self.top / "outside")
            (self.top / name / "d/link").symlink_to("../" * (2 + name.count("/")) + "outside")


@pytest.fixture
def sandbox(tmp_path):
    with fault_proxy("", lambda request: answer(404)) as store:
        listed = {"WorkspaceRoots": [f"{tmp_path}/work"], "MountRoots": [f"{tmp_path}/mount"]}
        config = {
            "GenericS3": [S3Server(store.endpoint).entry()],
            "SharedVolume": {"HostBasePath": "/shared", "ContainerBasePath": f"{tmp_path}/share"},
            "Transfer": listed | {"Attempts": 1, "AllowHosts": ["127.0.0.1"]},
        }
        with client_of(TransferService(config_of(config), on_network=True)) as client:
            yield Sandbox(tmp_path, client, store.endpoint)


def test_the_plan_that_is_mutated_works_as_it_is(sandbox):
    assert sandbox.carry_out(sandbox.plan(SOUND)) > 1
    assert read_tree(sandbox.top / "mount/r") == {"f": b"2"}


@reusing_the_service
@given(plans)
def test_an_arbitrary_plan_is_carried_out_or_refused(sandbox, fields):
    sandbox.carry_out(sandbox.plan(fields))


@reusing_the_service
@given(st.randoms(use_true_random=True))
def test_a_plan_with_changed_bytes_is_carried_out_or_refused(sandbox, chance):
    data = bytearray(sandbox.plan(SOUND).SerializeToString())
    for _ in range(chance.randint(1, 3)):
        data[chance.randrange(len(data))] = chance.choice(b"\0\1\n./*%\\{[a\x7f")
    try:
        plan = StoragePlan.FromString(bytes(data))
    except DecodeError:
        assume(False)
    sandbox.carry_out(plan)
