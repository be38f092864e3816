apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [buffer.yaml, inference.yaml, leader.yaml, volume.yaml]

# Build these from deploy/Dockerfile, push them, and name them here.
images:
  - {name: rolloutd-buffer, newName: registry.example.com/rolloutd-buffer, newTag: 0.3.0}
  - {name: rolloutd-sglang, newName: registry.example.com/rolloutd-sglang, newTag: 0.3.0}

configMapGenerator:
  - name: rolloutd
    files: [run.yaml] # Add the files of your judges and agents.
  - name: rolloutd-leader
    files: [haproxy.cfg]

secretGenerator:
  - name: rolloutd
    envs: [secrets.env]
