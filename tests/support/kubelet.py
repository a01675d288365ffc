"""What the Job controller, the scheduler and the kubelet would do, for tests to do by hand."""

import secrets

from tests.support.kube import eventually, timestamp


def create_pod(server, job_name, seconds_ago=0, **status):
    """A Pending Pod of a Job, as soon as that exists. Returns the Pod's name."""
    job = eventually(lambda: server.get("Job", job_name))
    template, name = job["spec"]["template"], f"{job_name}-{secrets.token_hex(3)}"
    metadata = template["metadata"] | {
        "name": name,
        "creationTimestamp": timestamp(seconds_ago),
        "ownerReferences": [{"kind": "Job", "name": job_name, "uid": job["metadata"]["uid"]}],
    }
    status = {"phase": "Pending"} | status
    server.create({"kind": "Pod", "metadata": metadata, "spec": template["spec"], "status": status})
    return name


def refuse_pod(server, job_name, message, seconds_ago=0):
    """The event of a Job whose Pod admission refused."""
    metadata, then = eventually(lambda: server.get("Job", job_name))["metadata"], seconds_ago
    server.create(
        {
            "kind": "Event",
            "metadata": {"name": f"{job_name}.{secrets.token_hex(4)}"},
            "involvedObject": {"kind": "Job", "name": job_name, "uid": metadata["uid"]},
            "type": "Warning",
            "reason": "FailedCreate",
            "message": f"Error creating: {message}",
            "firstTimestamp": timestamp(then),
            "lastTimestamp": timestamp(then),
        }
    )


def condition(kind, status, seconds_ago=0, **fields):
    return {
        "type": kind,
        "status": str(status),
        "lastTransitionTime": timestamp(seconds_ago),
    } | fields


def create_unscheduled_pod(server, job_name, seconds_ago=0, cause="Insufficient cpu"):
    message = f"0/2 nodes are available: 2 {cause}."
    unschedulable = condition("PodScheduled", False, reason="Unschedulable", message=message)
    return create_pod(server, job_name, seconds_ago, conditions=[unschedulable])


def set_containers(server, pod, state, phase, scheduled_seconds_ago=0):
    """Give every ordinary container of a Pod this state."""
    containers = server.get("Pod", pod)["spec"]["containers"]
    status = {
        "phase": phase,
        "conditions": [condition("PodScheduled", True, scheduled_seconds_ago)],
        "containerStatuses": [{"name": each["name"], "state": state} for each in containers],
    }
    server.patch("Pod", pod, {"status": status})


def run_pod(server, pod):
    set_containers(server, pod, {"running": {"startedAt": timestamp()}}, "Running")
    return pod


def end_pod(server, pod, exit_code=0):
    ended = {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed"}
    ended |= {"startedAt": timestamp(), "finishedAt": timestamp()}
    set_containers(server, pod, {"terminated": ended}, "Failed" if exit_code else "Succeeded")


def disrupt(server, pod, reason):
    """Begin to delete a Pod as the cluster does, for a reason such as EvictionByEvictionAPI."""
    conditions = [condition("DisruptionTarget", True, reason=reason), condition("Ready", False)]
    changes = {"metadata": {"deletionTimestamp": timestamp()}, "status": {"conditions": conditions}}
    server.patch("Pod", pod, changes)


def set_states(server, pod, **states):
    statuses = [{"name": name, "state": state} for name, state in states.items()]
    server.patch("Pod", pod, {"status": {"containerStatuses": statuses}})


def long_ended(exit_code):
    return {"terminated": {"exitCode": exit_code, "finishedAt": timestamp(120)}}
