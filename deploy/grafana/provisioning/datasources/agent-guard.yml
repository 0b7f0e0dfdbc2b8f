# Only for a Grafana with no Prometheus and Loki data sources yet: the dashboards work with any.
apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://localhost:9090
  - name: Loki
    type: loki
    access: proxy
    url: http://localhost:3100
