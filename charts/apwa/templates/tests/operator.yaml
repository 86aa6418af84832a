apiVersion: v1
kind: Pod
metadata:
  name: apwa-test
  namespace: {{ .Release.Namespace }}
  {{- include "apwa.labels" . | nindent 2 }}
    sidecar.istio.io/inject: "false"
  annotations:
    linkerd.io/inject: disabled
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- pick .Values.operator "imagePullSecrets" "nodeSelector" "tolerations" | toYaml | nindent 2 }}
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: test
      image: {{ quote .Values.image }}
      imagePullPolicy: {{ .Values.imagePullPolicy }}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      resources: {{ toJson .Values.pods.resources.inspector }}
      # The pod sends no token, and does not mount the Secret apwa-ca.
      env: [{name: NODE_TLS_REJECT_UNAUTHORIZED, value: "0"}, {name: NODE_NO_WARNINGS, value: "1"}]
      command: [node, --input-type=module, --eval]
      args:
        - |
          const checks = [
            ['The operator is ready', 'http://apwa:9090/readyz', 200],
            ['It serves metrics', 'http://apwa:9090/metrics', 200],
            ['Its API refuses a caller with no token', 'https://apwa:8080/v1/settings', 401],
          ];
          const deadline = Date.now() + 60_000;
          for (const [description, url, expectedStatus] of checks) {
            for (;;) {
              const result = await fetch(url, { signal: AbortSignal.timeout(3000) }).then(
                ({ status }) => status,
                (error) => error.cause ?? error,
              );
              if (result === expectedStatus) break;
              if (Date.now() > deadline) throw new Error(`${url}: expected HTTP ${expectedStatus}, received ${result}.`);
              await new Promise((resolve) => setTimeout(resolve, 500));
            }
            console.log(`${description}.`);
          }
          process.exit(0);
