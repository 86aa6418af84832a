# The image of the operator and of every pod that it starts. Build it from the Dockerfile.
image: ""
imagePullPolicy: IfNotPresent

# On OpenShift, pods take the UID that it assigns and use its DNS. Auto detects it from the cluster's API groups.
platform: Auto

# If set, the operator watches only these namespaces and has RBAC permissions only in them. They must exist.
namespaces: []

store:
  size: 20Gi
  # Default: the cluster's default StorageClass.
  storageClassName: ""
  # An existing PersistentVolumeClaim to use instead of the one that the chart creates.
  existingClaim: ""
  # With a bucket there is no PersistentVolumeClaim, and the operator has several replicas. See docs/operations.md.
  s3:
    bucket: ""
    prefix: ""
    region: us-east-1
    # The URL of an S3-compatible server. Default: AWS.
    endpoint: ""
    # A Secret in the operator's namespace with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    # Without one, the ServiceAccount apwa needs a workload identity: see operator.serviceAccountAnnotations.
    secretName: ""
    # Egress ports to allow in addition to the endpoint's, such as the target port of its Service.
    ports: []
    replicas: 2
  # The maximum size of one uploaded file, such as a table version in Parquet.
  maxUploadMiB: 16384
  # The maximum that one namespace may store, such as 5Gi. The annotation apwa.dev/store-quota on a Namespace overrides it.
  # Auto is 80% of the space that the other namespaces leave on the volume, or 1Ti in a bucket.
  namespaceQuota: Auto
  # Retention periods in days. null keeps the data until it is purged.
  retention:
    # Table versions and runs, counted from when a newer one replaced them.
    oldVersionDays: 30
    # Transcripts and artifacts, counted from the end of their run.
    transcriptDays: null
    # Cached responses, counted from the deletion of the last job that wrote or reused them.
    answerDays: null

operator:
  logLevel: info
  # Annotations for a workload identity, such as eks.amazonaws.com/role-arn.
  serviceAccountAnnotations: {}
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: "2", memory: 1Gi}
  imagePullSecrets: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  # The operator's allowed egress ports. They must include the target port of the API server's Service.
  apiServerPorts: [443, 6443, 8443]

# These require the Prometheus Operator's CRDs, and Grafana's dashboard sidecar.
monitoring:
  serviceMonitor: false
  alerts: false
  # With alerts: ApwaSpendHigh fires when a namespace's cost in the last hour exceeds this, in the currency of its Models' prices.
  maxCostPerHour: 100
  grafanaDashboard: false
  # Labels by which your Prometheus selects the monitor and the alert rules.
  labels: {}

caps:
  # The maximum number of AgentJobs with pods, across the cluster. Other jobs wait as Queued.
  runningJobs: 20
  # The maximum worker pods and sandboxes of one job, regardless of its spec.
  workers: 32
  sandboxes: 256
  # The maximum CPU and memory that an AgentJob's spec.resources can give to one pod.
  cpu: "4"
  memory: 8Gi
  # The private addresses and other namespaces' pods that a DataTable or an export may connect to, and the bounds of its
  # network.egress rules: [{cidr: 10.2.0.0/16, ports: [443]}, {namespaceName: minio}]. Without ports, every port is allowed.
  editorEgress: []
  # If set, a Capability's image must match an entry: an image, a repository, or a prefix that ends in "/".
  capabilityImages: []

sandboxes:
  # false runs tools even on a cluster that does not enforce NetworkPolicy, where their egress is unrestricted.
  requireIsolation: true
  # The DNS resolver for sandboxes with network access, as NetworkPolicy peers.
  dns:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
      podSelector: {matchLabels: {k8s-app: kube-dns}}
  # Pod, Service and node CIDRs that are not private, such as global IPv6 ranges. `internet: true` excludes them.
  clusterRanges: []

# Settings for the pods that run in users' namespaces.
pods:
  # Image pull Secrets that exist in each of those namespaces, as [{name: ...}].
  imagePullSecrets: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  # Overrides of the eight settings above for one pod role, such as {sandbox: {nodeSelector: {pool: untrusted}}}.
  byRole: {}
  # The cloud provider's credential endpoint, opened only for loads and exports that name a ServiceAccount.
  # EKS Pod Identity needs [{cidr: 169.254.170.23/32, ports: [80]}].
  identityEgress: []
  # An OTLP/HTTP collector for one span per model request. Set network.egress if it has a private address.
  tracing: {endpoint: ""}
  resources:
    manager:
      requests: {cpu: 50m, memory: 256Mi}
      limits: {cpu: "1", memory: 1Gi}
    worker:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {cpu: "1", memory: 1Gi}
    inspector:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {cpu: "1", memory: 512Mi}
    # Defaults for the resources that a Capability does not set.
    sandbox:
      requests: {cpu: 25m, memory: 64Mi}
      limits: {cpu: "1", memory: 512Mi, ephemeral-storage: 1Gi}
    table:
      requests: {cpu: 50m, memory: 256Mi}
      limits: {cpu: "2", memory: 1Gi}
    server:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {cpu: "1", memory: 1Gi}
