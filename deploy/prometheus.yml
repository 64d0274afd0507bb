# Scrapes a server on this host: prometheus --config.file=deploy/prometheus.yml
scrape_configs:
  - job_name: wrenserve
    scrape_interval: 2s
    static_configs:
      - targets: ["127.0.0.1:8000"]
