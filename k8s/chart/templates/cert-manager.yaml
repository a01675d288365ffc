{{- if eq (include "tesferry.issuer" .) "cert-manager" }}
{{- $name := include "tesferry.name" . }}{{ $namespace := .Release.Namespace }}
# The authority is the release's own, because whoever has a certificate of it may run tasks.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "tesferry.metadata" (list $ "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "tesferry.metadata" (list $ "authority") | nindent 2 }}
spec:
  isCA: true
  commonName: tesferry ca
  secretName: {{ $name }}-authority
  duration: {{ mul .Values.certificates.days 24 10 }}h
  # With the same key, old and new certificates accept each other.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "tesferry.metadata" (list $ "authority") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-authority}
{{- range $side := list "server" "client" }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "tesferry.metadata" (list $ $side) | nindent 2 }}
spec:
  commonName: tesferry {{ $side }}
  secretName: {{ $name }}-{{ $side }}-tls
  duration: {{ mul $.Values.certificates.days 24 }}h
  usages: [digital signature, {{ $side }} auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {kind: Issuer, name: {{ $name }}-authority}
  {{- if eq $side "server" }}
  dnsNames:
    {{- range $service := list "planner" "transfer" "verifier" }}
    {{- range list "" ".%" ".%.svc" ".%.svc.cluster.local" }}
    - {{ $name }}-{{ $service }}{{ replace "%" $namespace . }}
    {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
