{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "asof.name" . }}
  labels:
    {{- include "asof.selector" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "asof.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "asof.selector" . | nindent 14 }}
    - ports: [{port: 7400}, {port: 8081}, {port: 9092}]
      {{- /* A load balancer may hide where its clients come from. */}}
      {{- if eq .Values.external.mode "none" }}
      from:
        {{- toYaml .Values.networkPolicy.clients | nindent 8 }}
      {{- end }}
  egress:
    - to:
        - podSelector:
            matchLabels:
              {{- include "asof.selector" . | nindent 14 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
{{- end }}
