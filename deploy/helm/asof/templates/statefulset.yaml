{{- $name := include "asof.name" . }}
{{- $scheme := ternary "HTTPS" "HTTP" .Values.security.enabled }}
{{- if lt (int .Values.replicas) (int .Values.founders) }}
{{- fail "replicas cannot be below founders: every founder must start for the cluster to form" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels:
    {{- include "asof.selector" . | nindent 4 }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ .Values.replicas }}
  # A pod's number is its node's id.
  ordinals:
    start: 1
  # No founder is ready until all have met. Updates still go one pod at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "asof.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "asof.selector" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # They would add variables that begin with ASOF_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          {{- if eq .Values.placement.antiAffinity "required" }}
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "asof.selector" . | nindent 18 }}
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "asof.selector" . | nindent 20 }}
          {{- end }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "asof.selector" . | nindent 14 }}
      {{- with .Values.placement.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.placement.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.placement.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: asof
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: ASOF_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            {{- with .Values.placement.rackLabel }}
            - name: ASOF_RACK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['{{ . }}']"}}
            {{- end }}
            - {name: ASOF_DATA, value: /var/lib/asof/data}
            - {name: ASOF_PEERS, value: {{ include "asof.peers" . | quote }}}
            - {name: ASOF_PEER_ADVERTISE, value: "$(POD).{{ $name }}-nodes:7500"}
            # A pod that was scaled away may come back on its old volume.
            - {name: ASOF_REJOIN, value: "true"}
            - {name: ASOF_PEER_LISTEN, value: "0.0.0.0:7500"}
            - {name: ASOF_LISTEN, value: "0.0.0.0:7400"}
            - {name: ASOF_KAFKA_LISTEN, value: "0.0.0.0:9092"}
            - {name: ASOF_HTTP_LISTEN, value: "0.0.0.0:8081"}
            {{- if eq .Values.external.mode "single" }}
            - {name: ASOF_ADVERTISE_HOST, value: {{ include "asof.externalHost" . | quote }}}
            - {name: ASOF_KAFKA_SINGLE_ADDRESS, value: "true"}
            {{- else if eq .Values.external.mode "perNode" }}
            - {name: ASOF_ADVERTISE_HOST, value: "$(POD).{{ include "asof.externalHost" . }}"}
            {{- else }}
            - {name: ASOF_ADVERTISE_HOST, value: "$(POD).{{ $name }}-nodes.$(NAMESPACE).svc"}
            {{- end }}
            {{- if .Values.security.enabled }}
            - {name: ASOF_AUTH, value: "true"}
            - {name: ASOF_ADMIN_PASSWORD_FILE, value: /etc/asof/admin/password}
            - {name: ASOF_TLS_CERT, value: /etc/asof/tls/tls.crt}
            - {name: ASOF_TLS_KEY, value: /etc/asof/tls/tls.key}
            - {name: ASOF_PEER_TLS_CA, value: /etc/asof/tls/ca.crt}
            # For `kubectl exec POD -- asof status`.
            - {name: ASOF_USER, value: admin}
            - {name: ASOF_PASSWORD_FILE, value: /etc/asof/admin/password}
            - {name: ASOF_TLS_CA, value: /etc/asof/tls/ca.crt}
            - {name: ASOF_TLS_NAME, value: asof-peer}
            {{- else }}
            - {name: ASOF_ALLOW_UNAUTHENTICATED, value: "true"}
            {{- end }}
            {{- range $variable, $value := .Values.env }}
            - {name: {{ quote $variable }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: peer, containerPort: 7500}
            - {name: http, containerPort: 8081}
            - {name: kafka, containerPort: 9092}
          # An hour, since recovering a large directory must not be cut short.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Ready once it has a quorum and has caught up, so an update waits for that.
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /var/lib/asof}
            {{- if .Values.security.enabled }}
            - {name: tls, mountPath: /etc/asof/tls, readOnly: true}
            - {name: admin, mountPath: /etc/asof/admin, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ include "asof.tlsSecret" . }}
            defaultMode: 288 # 0440
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
        - name: admin
          secret:
            secretName: {{ include "asof.adminSecret" . }}
            defaultMode: 288 # 0440
            {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size }}
