# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a worker is lost in the tenth minute, and the model no longer fits
    interval: 1m
    input_series:
      - { series: 'up{job="tandem", instance="box"}', values: 1x40 }
      - { series: 'tandem_ready{instance="box"}', values: 1x9 0x30 }
      - { series: 'tandem_workers{instance="box"}', values: 3x9 2x30 }
      - { series: 'tandem_incidents_total{instance="box", kind="left", worker="attic"}', values: _x10 1x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 9m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="TandemIncident"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="TandemNotReady"}', value: 1 }
          - { labels: '{alertname="TandemWorkerMissing"}', value: 1 }
