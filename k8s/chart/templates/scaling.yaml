{{- range $service := list "gateway" "planner" "transfer" "verifier" }}
{{- $values := get $.Values $service }}{{ $this := list $ $service }}
{{- if and $values.replicas (dig "enabled" true $values) }}
{{- /*
Once an autoscaler has set `replicas`, Helm's server-side apply may not. So one sets a fixed number
too, for which it needs no metrics. But a gateway on SQLite must be alone from its start.
*/}}
{{- if or (ne $service "gateway") (include "tesferry.isAutoscaled" $values) }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tesferry.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "tesferry.name" $ }}-{{ $service }}}
  minReplicas: {{ $values.replicas }}
  maxReplicas: {{ max $values.replicas $values.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 500m}
{{- end }}
{{- if gt (max $values.replicas $values.maxReplicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tesferry.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tesferry.selector" $this | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
