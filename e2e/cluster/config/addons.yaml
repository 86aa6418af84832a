# DNS is a pod with the usual labels, so that NetworkPolicies meet it as they do in other clusters.
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns, namespace: kube-system}
data:
  Corefile: |
    .:53 {
      ready
      kubernetes cluster.local {
        kubeconfig /kubeconfig kubernetes-super-admin@kubernetes
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: kube-dns}}
  template:
    metadata: {labels: {k8s-app: kube-dns}}
    spec:
      dnsPolicy: Default
      containers:
        - name: coredns
          image: localhost/node:26
          command: [/coredns, -conf, /config/Corefile]
          startupProbe: {httpGet: {path: /ready, port: 8181}, periodSeconds: 1, failureThreshold: 60}
          volumeMounts:
            - {name: binary, mountPath: /coredns, readOnly: true}
            - {name: kubeconfig, mountPath: /kubeconfig, readOnly: true}
            - {name: config, mountPath: /config}
      volumes:
        - {name: binary, hostPath: {path: "$COREDNS"}}
        - {name: kubeconfig, hostPath: {path: "$ADMIN_CONFIG"}}
        - {name: config, configMap: {name: coredns}}
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec:
  clusterIP: $DNS_IP
  selector: {k8s-app: kube-dns}
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53, protocol: TCP}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: standard
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
provisioner: kubernetes.io/no-provisioner
