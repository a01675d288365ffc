# What `tesferry doctor` needs in a planner's Pod, beyond the planner's own rights.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: doctor
rules:
  # For dry runs. Whoever may create Jobs can have any Pod made already.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: doctor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: doctor}
subjects:
  - {kind: ServiceAccount, name: planner, namespace: tesferry}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tesferry-doctor
rules:
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tesferry-doctor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tesferry-doctor}
subjects:
  - {kind: ServiceAccount, name: planner, namespace: tesferry}
