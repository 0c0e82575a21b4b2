{{- define "asof.name" -}}
{{- if contains "asof" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-asof{{ end -}}
{{- end }}

{{- define "asof.selector" -}}
app.kubernetes.io/name: asof
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "asof.tlsSecret" -}}
{{ .Values.security.tlsSecret | default (printf "%s-tls" (include "asof.name" .)) }}
{{- end }}

{{- define "asof.adminSecret" -}}
{{ .Values.security.adminSecret | default (printf "%s-admin" (include "asof.name" .)) }}
{{- end }}

{{- define "asof.externalHost" -}}
{{ required "external.host must name the address that clients outside use" .Values.external.host }}
{{- end }}

{{- define "asof.peers" -}}
{{- $name := include "asof.name" . }}
{{- range $index := until (int .Values.founders) }}
{{- if $index }},{{ end }}{{ add1 $index }}={{ $name }}-{{ add1 $index }}.{{ $name }}-nodes:7500
{{- end }}
{{- end }}

{{- define "asof.clientPorts" -}}
- {name: grpc, port: 7400, targetPort: grpc}
- {name: kafka, port: 9092, targetPort: kafka}
- {name: http, port: 8081, targetPort: http}
{{- end }}
