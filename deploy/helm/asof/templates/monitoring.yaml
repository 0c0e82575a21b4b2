{{- $name := include "asof.name" . }}
{{- if .Values.monitoring.operator }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- merge (include "asof.selector" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "asof.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: "asof/{{ .Release.Namespace }}/{{ $name }}"}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
      {{- if .Values.security.enabled }}
      scheme: https
      tlsConfig:
        serverName: asof-peer
        ca:
          secret: {name: {{ include "asof.tlsSecret" . }}, key: ca.crt}
      basicAuth:
        username: {name: {{ .Values.monitoring.scrapeSecret }}, key: username}
        password: {name: {{ .Values.monitoring.scrapeSecret }}, key: password}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- merge (include "asof.selector" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- include "asof.selector" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  asof.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
