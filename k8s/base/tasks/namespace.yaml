apiVersion: v1
kind: Namespace
metadata:
  name: tesferry-tasks
  labels:
    tesferry/tasks: "true"
    # Images run as their own user, which is often root.
    pod-security.kubernetes.io/enforce: baseline
    pod-security.kubernetes.io/warn: baseline
