apiVersion: 1
providers:
  - name: dynsc
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
