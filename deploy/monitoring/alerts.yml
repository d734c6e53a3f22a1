groups:
  - name: tandem
    rules:
      - alert: TandemDown
        expr: up{job="tandem"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer." }

      - alert: TandemNotReady
        expr: tandem_ready == 0
        for: 10m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot serve; tandem status says why." }

      - alert: TandemWorkerMissing
        expr: tandem_workers < max_over_time(tandem_workers[1h])
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has fewer workers than it had within the hour." }

      - alert: TandemWorkerQuarantined
        expr: tandem_workers_quarantined > 0
        labels: { severity: warning }
        annotations: { summary: "A device of {{ $labels.instance }} keeps failing; tandem status names it." }

      # A series starts at its first incident, which increase() cannot see.
      - alert: TandemIncident
        expr: >-
          increase(tandem_incidents_total[15m]) > 0
          or (tandem_incidents_total unless tandem_incidents_total offset 15m)
        labels: { severity: warning }
        annotations: { summary: "Worker {{ $labels.worker }} had an incident of the kind {{ $labels.kind }}." }

      - alert: TandemRequestsFail
        expr: >-
          sum by (instance) (rate(tandem_http_requests_total{route=~"/v1/.*", status=~"5.."}[5m]))
          / sum by (instance) (rate(tandem_http_requests_total{route=~"/v1/.*"}[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Over 5% of the requests to {{ $labels.instance }} fail." }

      - alert: TandemRequestsWait
        expr: tandem_requests_queued > 0
        for: 15m
        labels: { severity: info }
        annotations: { summary: "{{ $labels.instance }} has had a queue for 15 minutes." }
