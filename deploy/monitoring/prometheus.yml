rule_files: [alerts.yml]

scrape_configs:
  - job_name: tandem
    scrape_interval: 15s
    # The file holds the server's API key.
    authorization: { credentials_file: tandem-api-key }
    static_configs:
      - targets: ["localhost:8080"]
