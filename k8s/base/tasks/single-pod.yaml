# The account of a Pod that has executors in it. Only the worker's containers get its token, and
# it cannot create Pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: task
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: task
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, watch, update]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, watch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get, patch, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: task
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: task}
subjects:
  - {kind: ServiceAccount, name: task}
