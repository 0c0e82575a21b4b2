# Written by deploy/generate from deploy/helm/asof. Change the chart, or patch with kustomize.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: asof
  labels:
    app.kubernetes.io/name: asof
    app.kubernetes.io/instance: "asof"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: asof
      app.kubernetes.io/instance: "asof"
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: asof
              app.kubernetes.io/instance: "asof"
    - ports: [{port: 7400}, {port: 8081}, {port: 9092}]
      from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              asof-client: "true"
  egress:
    - to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: asof
              app.kubernetes.io/instance: "asof"
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: asof
  labels:
    app.kubernetes.io/name: asof
    app.kubernetes.io/instance: "asof"
spec:
  # Any two nodes may be the majority of some partition, however large the cluster.
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: asof
      app.kubernetes.io/instance: "asof"
---
# Gives each pod a name, which its peers need before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: asof-nodes
  labels:
    app.kubernetes.io/name: asof
    app.kubernetes.io/instance: "asof"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: asof
    app.kubernetes.io/instance: "asof"
  ports:
    - {name: peer, port: 7500, targetPort: peer}
    - {name: grpc, port: 7400, targetPort: grpc}
    - {name: kafka, port: 9092, targetPort: kafka}
    - {name: http, port: 8081, targetPort: http}
---
# Where clients start: any node that is ready.
apiVersion: v1
kind: Service
metadata:
  name: asof
  labels:
    app.kubernetes.io/name: asof
    app.kubernetes.io/instance: "asof"
spec:
  selector:
    app.kubernetes.io/name: asof
    app.kubernetes.io/instance: "asof"
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
    - {name: kafka, port: 9092, targetPort: kafka}
    - {name: http, port: 8081, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: asof
  labels:
    app.kubernetes.io/name: asof
    app.kubernetes.io/instance: "asof"
spec:
  serviceName: asof-nodes
  replicas: 3
  # A pod's number is its node's id.
  ordinals:
    start: 1
  # No founder is ready until all have met. Updates still go one pod at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels:
      app.kubernetes.io/name: asof
      app.kubernetes.io/instance: "asof"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: asof
        app.kubernetes.io/instance: "asof"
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
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: asof
                  app.kubernetes.io/instance: "asof"
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: asof
              app.kubernetes.io/instance: "asof"
      containers:
        - name: asof
          image: "localhost/asof:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [serve]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: ASOF_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - {name: ASOF_DATA, value: /var/lib/asof/data}
            - {name: ASOF_PEERS, value: "1=asof-1.asof-nodes:7500,2=asof-2.asof-nodes:7500,3=asof-3.asof-nodes:7500"}
            - {name: ASOF_PEER_ADVERTISE, value: "$(POD).asof-nodes:7500"}
            # A pod that was scaled away may come back on its old volume.
            - {name: ASOF_REJOIN, value: "true"}
            - {name: ASOF_PEER_LISTEN, value: "0.0.0.0:7500"}
            - {name: ASOF_LISTEN, value: "0.0.0.0:7400"}
            - {name: ASOF_KAFKA_LISTEN, value: "0.0.0.0:9092"}
            - {name: ASOF_HTTP_LISTEN, value: "0.0.0.0:8081"}
            - {name: ASOF_ADVERTISE_HOST, value: "$(POD).asof-nodes.$(NAMESPACE).svc"}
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
            - {name: "ASOF_LOG_FORMAT", value: "json"}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: peer, containerPort: 7500}
            - {name: http, containerPort: 8081}
            - {name: kafka, containerPort: 9092}
          # An hour, since recovering a large directory must not be cut short.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Ready once it has a quorum and has caught up, so an update waits for that.
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            limits:
              memory: 4Gi
            requests:
              cpu: 500m
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /var/lib/asof}
            - {name: tls, mountPath: /etc/asof/tls, readOnly: true}
            - {name: admin, mountPath: /etc/asof/admin, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: asof-tls
            defaultMode: 288 # 0440
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
        - name: admin
          secret:
            secretName: asof-admin
            defaultMode: 288 # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
