"""Short spellings of a task's entries."""


def source(path, url=None, **fields):
    return {"path": path, "url": url or f"s3://lab/in{path}", **fields}


def result(path, url=None, **fields):
    return {"path": path, "url": url or f"s3://lab/out{path}", **fields}


def executors(**fields):
    return [{"image": "busybox", "command": ["true"], **fields}]


def mounted(plan):
    return [mount.path for mount in plan.mounts]


def storage(*mounts, **claims):
    """A Kubernetes section in which each mounted volume has a claim, by default of its own name."""
    names = sorted({mount["name"] for mount in mounts} | set(claims))
    volumes = [
        {"name": name, "persistentVolumeClaim": claims.get(name, {"claimName": name})}
        for name in names
    ]
    return {"Storage": {"volumes": volumes, "volumeMounts": list(mounts)}}
