# Complete as it is. To add it to your own Prometheus, copy `rule_files` and the job.
rule_files:
  - rules.yml

scrape_configs:
  - job_name: agent-guard
    scrape_interval: 15s
    file_sd_configs:
      - files: [targets.yml]
    relabel_configs:
      # The dashboards match metrics and events by `host`. A target may set its own.
      - source_labels: [host, __address__]
        regex: ';(\[.+\]|[\d.]+|[^.:]+)(\..*)?:\d+'
        target_label: host
