# Scale this at any time. One buffer schedules the run, and all of them store and serve tokens, so a
# standby counts as ready. The Service's name has an address for each, and our callers find the leader.
apiVersion: v1
kind: Service
metadata:
  name: rolloutd-buffer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: rolloutd-buffer}
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rolloutd-buffer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: rolloutd-buffer}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rolloutd-buffer
spec:
  serviceName: rolloutd-buffer
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: rolloutd-buffer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rolloutd-buffer}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: rolloutd-buffer}
      enableServiceLinks: false # Their ROLLOUTD_* variables would be read as settings.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: buffer
          image: rolloutd-buffer
          args: [buffer, /config/run.yaml]
          env:
            - {name: HF_HOME, value: /shared/models}
          envFrom:
            - secretRef: {name: rolloutd}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: shared, mountPath: /shared}
      volumes:
        - {name: config, configMap: {name: rolloutd}}
        - {name: shared, persistentVolumeClaim: {claimName: rolloutd-shared}}
