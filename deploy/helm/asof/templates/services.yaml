{{- $name := include "asof.name" . }}
# Gives each pod a name, which its peers need before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels:
    {{- include "asof.selector" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "asof.selector" . | nindent 4 }}
  ports:
    - {name: peer, port: 7500, targetPort: peer}
    {{- include "asof.clientPorts" . | nindent 4 }}
---
# Where clients start: any node that is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "asof.selector" . | nindent 4 }}
spec:
  selector:
    {{- include "asof.selector" . | nindent 4 }}
  ports:
    {{- include "asof.clientPorts" . | nindent 4 }}
