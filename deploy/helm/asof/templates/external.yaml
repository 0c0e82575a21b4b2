{{- $name := include "asof.name" . }}
{{- $external := .Values.external }}
{{- $isPerNode := eq $external.mode "perNode" }}
{{- if ne $external.mode "none" }}
{{- range $index := until (ternary (int .Values.replicas) 1 $isPerNode) }}
{{- $pod := printf "%s-%d" $name (add1 $index) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ ternary $pod $name $isPerNode }}-external
  labels:
    {{- include "asof.selector" $ | nindent 4 }}
  {{- $host := printf "%s%s" (ternary (printf "%s." $pod) "" $isPerNode) $external.host }}
  annotations:
    {{- merge (dict) $external.annotations (dict "external-dns.alpha.kubernetes.io/hostname" $host) | toYaml | nindent 4 }}
spec:
  type: {{ $external.type }}
  {{- with $external.sourceRanges }}
  loadBalancerSourceRanges:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    {{- include "asof.selector" $ | nindent 4 }}
    {{- if $isPerNode }}
    statefulset.kubernetes.io/pod-name: {{ $pod }}
    {{- end }}
  ports:
    {{- include "asof.clientPorts" $ | nindent 4 }}
{{- end }}
{{- end }}
