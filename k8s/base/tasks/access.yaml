# Who may do what in the tasks' namespace. Executors have no token at all.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: worker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: worker
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, watch, update]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, deletecollection]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get, deletecollection, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: worker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: worker}
subjects:
  - {kind: ServiceAccount, name: worker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: planner
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get, list, watch, update, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, deletecollection, list, watch, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, get, update]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, deletecollection]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, deletecollection, watch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get, deletecollection, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: planner
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: planner}
subjects:
  - {kind: ServiceAccount, name: planner, namespace: tesferry}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: certificates
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [tesferry-client-tls]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: certificates
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: certificates}
subjects:
  - {kind: ServiceAccount, name: certificates, namespace: tesferry}
