apiVersion: 1
providers:
  - {name: rolloutd, type: file, options: {path: /etc/grafana/dashboards}}
