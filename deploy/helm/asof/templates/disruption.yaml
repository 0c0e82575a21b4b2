apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "asof.name" . }}
  labels:
    {{- include "asof.selector" . | nindent 4 }}
spec:
  # Any two nodes may be the majority of some partition, however large the cluster.
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "asof.selector" . | nindent 6 }}
