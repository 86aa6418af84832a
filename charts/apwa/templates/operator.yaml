{{- $image := required "Set image to an apwa image, such as --set image=registry.example.com/apwa:0.1.0" .Values.image }}
{{- $pods := merge (dict "image" $image "imagePullPolicy" .Values.imagePullPolicy) .Values.pods }}
{{- $_ := set $pods "sandboxes" .Values.sandboxes }}
{{- $_ := set $pods "caps" .Values.caps }}
{{- $_ := set $pods "namespaces" .Values.namespaces }}
{{- $isOpenShift := eq (include "apwa.isOpenShift" .) "true" }}
{{- $_ := set $pods "isOpenShift" $isOpenShift }}
{{- $s3 := .Values.store.s3 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: apwa
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
spec:
  {{- if $s3.bucket }}
  replicas: {{ $s3.replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- else }}
  # Only one pod can mount the store's volume. Clients retry during a restart.
  replicas: 1
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "apwa.selector" . | nindent 6 }}
  template:
    metadata:
      {{- $labels := dict "sidecar.istio.io/inject" "false" "istio.io/dataplane-mode" "none" }}
      {{- $annotations := dict "linkerd.io/inject" "disabled" "cluster-autoscaler.kubernetes.io/safe-to-evict" "true" }}
      labels: {{ merge (include "apwa.selector" . | fromYaml) (.Values.operator.podLabels | default dict) $labels | toJson }}
      annotations: {{ merge (dict) (.Values.operator.podAnnotations | default dict) $annotations | toJson }}
    spec:
      serviceAccountName: apwa
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.operator.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      affinity: {{ toJson .Values.operator.affinity }}
      {{- $apart := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
      {{- $_ := set $apart "labelSelector" (dict "matchLabels" (include "apwa.selector" . | fromYaml)) }}
      topologySpreadConstraints: {{ .Values.operator.topologySpreadConstraints | default (list $apart) | toJson }}
      priorityClassName: {{ quote .Values.operator.priorityClassName }}
      securityContext:
        runAsNonRoot: true
        {{- if not $isOpenShift }}
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        {{- end }}
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [operator, --pods, {{ toJson $pods | quote }}]
          env:
            - {name: APWA_LOG_LEVEL, value: {{ quote .Values.operator.logLevel }}}
            - {name: APWA_STORE, value: {{ pick .Values.store "s3" "maxUploadMiB" "retention" "namespaceQuota" | toJson | quote }}}
            - {name: APWA_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOME, value: /tmp}
          ports:
            - {name: api, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: tmp, mountPath: /tmp}
            {{- if $s3.secretName }}
            - {name: store-keys, mountPath: /var/run/apwa/store-keys, readOnly: true}
            {{- end }}
      volumes:
        {{- if $s3.secretName }}
        - {name: store-keys, secret: {secretName: {{ quote $s3.secretName }}}}
        {{- end }}
        - name: store
          {{- if $s3.bucket }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ .Values.store.existingClaim | default "apwa-store" | quote }}
          {{- end }}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: apwa
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
spec:
  selector:
    {{- include "apwa.selector" . | nindent 4 }}
  ports:
    - {name: api, port: 8080, targetPort: api}
    - {name: metrics, port: 9090, targetPort: metrics}
    # Sandboxes probe these two ports to verify their NetworkPolicy.
    - {name: control, port: 7412}
    - {name: canary, port: 7413}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: apwa
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "apwa.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # No selector can match the API server, which proxies the CLI's requests and receives the operator's.
  ingress:
    - ports: [{protocol: TCP, port: 8080}, {protocol: TCP, port: 9090}]
    # Allows all sources, so that only a sandbox's own policy can block the canary port.
    - ports: [{protocol: TCP, port: 7412}, {protocol: TCP, port: 7413}]
  egress:
    - ports:
        {{- range required "operator.apiServerPorts needs a port" (.Values.operator.apiServerPorts | default nil) }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    {{- if $s3.bucket }}
    {{- $url := urlParse $s3.endpoint }}
    {{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (ternary "80" "443" (eq $url.scheme "http")) }}
    - ports:
        - {protocol: UDP, port: 53}
        {{- range concat (list 53 443 $port) $s3.ports }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    {{- if $isOpenShift }}
    - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: openshift-dns}}}]
      ports: [{protocol: UDP, port: 5353}, {protocol: TCP, port: 5353}]
    {{- end }}
    # A follower forwards requests to the leader.
    - to: [{podSelector: {matchLabels: {{ include "apwa.selector" . | fromYaml | toJson }}}}]
      ports: [{protocol: TCP, port: 8080}]
    {{- if not $s3.secretName }}
    # The agent of EKS Pod Identity.
    - to: [{ipBlock: {cidr: 169.254.170.23/32}}]
      ports: [{protocol: TCP, port: 80}]
    {{- end }}
    {{- end }}
{{- if and $s3.bucket (not $s3.secretName) (.Capabilities.APIVersions.Has "cilium.io/v2/CiliumNetworkPolicy") }}
---
# Cilium classifies the agent of EKS Pod Identity as the host, which no ipBlock matches.
apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
metadata:
  name: apwa
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
spec:
  endpointSelector:
    matchLabels:
      {{- include "apwa.selector" . | nindent 6 }}
  egress:
    - toEntities: [host]
      toPorts: [{ports: [{protocol: TCP, port: "80"}]}]
{{- end }}
{{- if and $s3.bucket (gt (int $s3.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: apwa
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "apwa.selector" . | nindent 6 }}
{{- end }}
