# For datasets, checkpoints, the history, the model cache and the trainer's weights. The trainer
# mounts it at /shared too, and runs as the same user.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rolloutd-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
