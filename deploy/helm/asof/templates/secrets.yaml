{{- $name := include "asof.name" . }}
{{- $namespace := .Release.Namespace }}
{{- if and .Values.security.enabled (not .Values.security.tlsSecret) }}
{{- $hosts := list "asof-peer" "localhost" $name (printf "%s.%s.svc" $name $namespace) (printf "*.%s-nodes.%s.svc" $name $namespace) }}
{{- with .Values.external.host }}
{{- $hosts = concat $hosts (list . (printf "*.%s" .)) }}
{{- end }}
{{- /* The authority is kept for good, and the certificate until its names change. */}}
{{- $kept := lookup "v1" "Secret" $namespace (include "asof.tlsSecret" .) }}
{{- $data := $kept.data }}
{{- if ne (dig "metadata" "annotations" "asof/hosts" "" $kept) (join "," $hosts) }}
{{- $authority := "" }}
{{- if $data }}
{{- $authority = buildCustomCert (index $data "ca.crt") (index $data "ca.key") }}
{{- else }}
{{- $authority = genCA (printf "%s authority" $name) 7300 }}
{{- end }}
{{- $issued := genSignedCert $name nil $hosts 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "ca.key" (b64enc $authority.Key) "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "asof.tlsSecret" . }}
  labels:
    {{- include "asof.selector" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    asof/hosts: {{ join "," $hosts | quote }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
{{- if and .Values.security.enabled (not .Values.security.adminSecret) }}
{{- $kept := lookup "v1" "Secret" $namespace (include "asof.adminSecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "asof.adminSecret" . }}
  labels:
    {{- include "asof.selector" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) $kept | quote }}
{{- end }}
