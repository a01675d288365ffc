apiVersion: v1
kind: ConfigMap
metadata: {{- include "tesferry.metadata" (list $ "config") | nindent 2 }}
data:
  config.yaml: | {{- include "tesferry.config" . | nindent 4 }}
