{{- with .Values.ingress }}
{{- if .host }}
{{- $name := include "tesferry.name" $ }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tesferry.metadata" (list $ "gateway") | nindent 2 }}
  {{- /* By default, ingress-nginx would refuse a task of over 1 MB, and hold back a live log. */}}
  {{- $nginx := dict "nginx.ingress.kubernetes.io/proxy-body-size" "0" "nginx.ingress.kubernetes.io/proxy-buffering" "off" }}
  annotations: {{- mergeOverwrite $nginx .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tls }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ .tlsSecret | default (print $name "-ingress-tls") | quote }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}-gateway, port: {name: http}}
{{- end }}
{{- end }}
