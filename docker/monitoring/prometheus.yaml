global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: trainer
    static_configs: [{targets: ["trainer:9100"]}]

  - job_name: dashboard
    authorization: {credentials_file: /run/secrets/token}
    static_configs: [{targets: ["dashboard:8080"]}]

  # Compose gives a scaled service one name, with an address for each replica.
  - job_name: worker
    dns_sd_configs: [{names: [worker], type: A, port: 9100}]

  - job_name: reward
    authorization: {credentials_file: /run/secrets/token}
    dns_sd_configs: [{names: [reward], type: A, port: 8000}]
