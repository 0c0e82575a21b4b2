# Scrapes a secured cluster outside Kubernetes. See docs/operations.md for the user.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: asof
    scrape_interval: 15s
    scheme: https
    tls_config:
      ca_file: /etc/prometheus/asof/ca.crt
      server_name: asof-peer
    basic_auth:
      username: prometheus
      password_file: /etc/prometheus/asof/password
    static_configs:
      - targets: [a.example.com:8081, b.example.com:8081, c.example.com:8081]
