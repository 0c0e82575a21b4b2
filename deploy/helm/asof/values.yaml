image:
  # Build it with deploy/image/build, and push it where your cluster can pull it.
  repository: localhost/asof
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Raise it at any time. Before lowering it, drain the nodes that will go: see docs/deployment.md.
replicas: 3
# The nodes that form the cluster, and that later ones join through. Never change it.
founders: 3

storage:
  size: 100Gi
  # Empty: the cluster's default class.
  className: ""

resources:
  requests:
    cpu: 500m
    memory: 1Gi
  limits:
    memory: 4Gi

security:
  # false: no TLS and no passwords. Whoever reaches a pod may do everything.
  enabled: true
  # A Secret with ca.crt, tls.crt and tls.key. Empty: the chart makes one and keeps it.
  tlsSecret: ""
  # A Secret whose key `password` is the administrator's. Empty: the chart makes one and keeps it.
  adminSecret: ""

placement:
  # required: never two nodes on one machine. preferred: only where there is no other room.
  antiAffinity: required
  # A label of the pod that names its rack or zone. Empty: replicas are placed without racks.
  rackLabel: ""
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# Clients outside Kubernetes. Those inside are then told the same addresses.
external:
  # none. single: one Service, reached as `host`. perNode: a Service for each pod, as POD.`host`.
  mode: none
  host: ""
  type: LoadBalancer
  annotations: {}
  # Empty: any address.
  sourceRanges: []

networkPolicy:
  enabled: true
  # Who may reach the gRPC, Kafka and HTTP ports. Only Asof's own pods reach the peer port.
  clients:
    - podSelector: {}
    - namespaceSelector:
        matchLabels:
          asof-client: "true"

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  operator: false
  # A Secret with the `username` and `password` of a user who may describe the cluster.
  scrapeSecret: asof-prometheus
  # The labels that your Prometheus selects them by.
  labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false

podAnnotations: {}

# More settings of `asof serve`, as in ASOF_AUTO_CREATE_TOPICS: "true". See docs/configuration.md.
env:
  ASOF_LOG_FORMAT: json
