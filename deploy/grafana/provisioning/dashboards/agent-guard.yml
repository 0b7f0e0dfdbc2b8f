apiVersion: 1
providers:
  - name: agent-guard
    type: file
    folder: agent-guard
    options:
      # Copy ../../dashboards/*.json here.
      path: /var/lib/grafana/dashboards/agent-guard
