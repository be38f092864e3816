global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: buffer
    authorization: {credentials_file: /tmp/token}
    dns_sd_configs: # One address for each replica.
      - {names: [buffer], type: A, port: 8000}
  - job_name: inference
    authorization: {credentials_file: /tmp/token}
    dns_sd_configs:
      - {names: [inference], type: A, port: 8001}
