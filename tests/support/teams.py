"""Teams with real MinIO users, each of which a policy holds to one bucket."""

import json
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

from minio import MinioAdmin
from minio.credentials import StaticProvider

from tests.support.s3 import KEY, SECRET, Bucket


@dataclass
class User:
    bucket: Bucket
    key: str
    secret: str

    def entry(self, **settings):
        return self.bucket.entry(Key=self.key, Secret=self.secret, **settings)

    def remove(self):
        _admin(self.bucket.server).user_remove(self.key)


def user_of(bucket, actions=("s3:*",)):
    """A new user who may take those actions in this bucket, and none in any other."""
    user = User(bucket, f"user-{secrets.token_hex(6)}", secrets.token_hex(16))
    resources = [f"arn:aws:s3:::{bucket.name}{part}" for part in ("", "/*")]
    statement = {"Effect": "Allow", "Action": actions, "Resource": resources}
    admin = _admin(bucket.server)
    with tempfile.TemporaryDirectory() as directory:
        policy = Path(directory, "policy.json")
        policy.write_text(json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
        admin.policy_add(user.key, str(policy))
    admin.user_add(user.key, user.secret)
    admin.policy_set(user.key, user=user.key)
    return user


def without_keys(entry):
    return {key: value for key, value in entry.items() if key not in ("Key", "Secret")}


def _admin(server):
    address = server.endpoint.removeprefix("http://")
    return MinioAdmin(endpoint=address, credentials=StaticProvider(KEY, SECRET), secure=False)
