# For curl, grpcurl and the dashboard. A Service alone cannot single out the leader: the standbys
# would have to be unready, which stops rolling updates and drains. The run does not depend on this.
apiVersion: v1
kind: Service
metadata:
  name: rolloutd-leader
spec:
  selector: {app.kubernetes.io/name: rolloutd-leader}
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rolloutd-leader
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rolloutd-leader}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rolloutd-leader}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:3.0-alpine
          args: [haproxy, -db, -f, /config/haproxy.cfg]
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            # HAProxy uses no search domains, so change this if your cluster has another domain.
            - {name: BUFFERS, value: rolloutd-buffer.$(NAMESPACE).svc.cluster.local}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - {name: config, configMap: {name: rolloutd-leader}}
