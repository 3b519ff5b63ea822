# Run with: promtool test rules alerts_test.yml
# Each test lists all that fires, so an alert too many fails it too.
rule_files: [alerts.yml]
tests:
  - name: a server that is away, but not one that restarts or another job's
    interval: 1m
    input_series:
      - {series: 'up{job="fleetpki", instance="a"}', values: 0x60}
      - {series: 'up{job="fleetpki", instance="b"}', values: 1x27 0x3}
      - {series: 'up{job="node", instance="a"}', values: 0x60}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FleetpkiDown", severity="critical", instance="a", job="fleetpki"}', value: 1}

  - name: servers in trouble beside a sound one
    interval: 1m
    input_series:
      - {series: 'fleetpki_ready{instance="a"}', values: 0x60}
      - {series: 'fleetpki_ready{instance="b"}', values: 1x60}
      - {series: 'fleetpki_store_up{instance="a"}', values: 0x60}
      - {series: 'fleetpki_store_up{instance="b"}', values: 1x60}
      - {series: 'fleetpki_replica_link_up{instance="a"}', values: 0x60}
      - {series: 'fleetpki_replica_link_up{instance="b"}', values: 1x60}
      - {series: 'fleetpki_warnings{instance="a"}', values: 1x60}
      - {series: 'fleetpki_warnings{instance="b"}', values: 0x60}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FleetpkiNotReady", severity="critical", instance="a"}', value: 1}
          - {labels: '{alertname="FleetpkiStoreDown", severity="critical", instance="a"}', value: 1}
          - {labels: '{alertname="FleetpkiLinkDown", severity="warning", instance="a"}', value: 1}
          - {labels: '{alertname="FleetpkiWarnings", severity="info", instance="a"}', value: 1}

  - name: failures count, and refusals do not
    interval: 1m
    input_series:
      - {series: 'fleetpki_requests_total{api="grpc", outcome="ok"}', values: 0+9x60}
      - {series: 'fleetpki_requests_total{api="grpc", outcome="failed"}', values: 0+1x60}
      - {series: 'fleetpki_requests_total{api="puppet", outcome="refused"}', values: 0+99x60}
      - {series: 'fleetpki_requests_total{api="puppet", outcome="failed"}', values: 0+1x60}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FleetpkiRequestsFailing", severity="warning", api="grpc"}', value: 1}

  - name: a slow key and a slow disk
    interval: 1m
    input_series:
      - {series: 'fleetpki_signing_duration_seconds_sum{instance="a"}', values: 0+20x60}
      - {series: 'fleetpki_signing_duration_seconds_count{instance="a"}', values: 0+10x60}
      - {series: 'fleetpki_signing_duration_seconds_sum{instance="b"}', values: 0+1x60}
      - {series: 'fleetpki_signing_duration_seconds_count{instance="b"}', values: 0+10x60}
      - {series: 'fleetpki_commit_duration_seconds_sum{instance="a"}', values: 0+1x60}
      - {series: 'fleetpki_commit_duration_seconds_count{instance="a"}', values: 0+10x60}
      - {series: 'fleetpki_commit_duration_seconds_sum{instance="b"}', values: 0+20x60}
      - {series: 'fleetpki_commit_duration_seconds_count{instance="b"}', values: 0+10x60}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FleetpkiSigningSlow", severity="warning", instance="a"}', value: 1}
          - {labels: '{alertname="FleetpkiCommitsSlow", severity="warning", instance="b"}', value: 1}

  - name: hosts that nobody attends to
    interval: 1m
    input_series:
      - {series: 'fleetpki_waiting{instance="a", kind="salt"}', values: 2x300}
      - {series: 'fleetpki_waiting{instance="a", kind="puppet"}', values: 1x100 0 1x200}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 5h
        exp_samples:
          - {labels: '{alertname="FleetpkiHostsWaiting", severity="info", kind="salt"}', value: 1}

  - name: hosts near their end, and findings that last
    interval: 1m
    input_series:
      - {series: 'fleetpki_hosts_expiring{instance="a"}', values: 3x120}
      - {series: 'fleetpki_hosts_expired{instance="a"}', values: 1x120}
      - {series: 'fleetpki_findings{instance="a", code="salt-master-down", level="fault", frontend="m1"}', values: 1x120}
      - {series: 'fleetpki_findings{instance="a", code="upstream-login", level="fault"}', values: 1x120}
      - {series: 'fleetpki_findings{instance="a", code="salt-signing", level="unknown", frontend="m2"}', values: 1x120}
      - {series: 'fleetpki_findings{instance="a", code="not-in-force", level="warning", frontend="m2"}', values: 1x120}
      - {series: 'fleetpki_findings{instance="a", code="not-in-force", level="fault", frontend="m3"}', values: _x88 1x2}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="FleetpkiHostsExpiring", severity="warning"}', value: 1}
          - {labels: '{alertname="FleetpkiHostsExpired", severity="warning"}', value: 1}
          - {labels: '{alertname="FleetpkiRevocationsUnenforced", severity="critical", code="salt-master-down", level="fault", frontend="m1"}', value: 1}
          - {labels: '{alertname="FleetpkiFinding", severity="warning", code="upstream-login", level="fault"}', value: 1}
          - {labels: '{alertname="FleetpkiFinding", severity="warning", code="salt-signing", level="unknown", frontend="m2"}', value: 1}

  - name: CAs and CRLs near their end
    interval: 1m
    input_series:
      - {series: 'fleetpki_ca_expiry_timestamp_seconds{instance="a", issuer="far"}', values: 31622400x60}
      - {series: 'fleetpki_ca_expiry_timestamp_seconds{instance="a", issuer="near"}', values: 2678400x60}
      - {series: 'fleetpki_ca_expiry_timestamp_seconds{instance="a", issuer="close"}', values: 2505600x60}
      - {series: 'fleetpki_crl_expiry_timestamp_seconds{instance="a", issuer="far"}', values: 7862400x60}
      - {series: 'fleetpki_crl_expiry_timestamp_seconds{instance="a", issuer="near"}', values: 691200x60}
      - {series: 'fleetpki_crl_expiry_timestamp_seconds{instance="a", issuer="close"}', values: 518400x60}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FleetpkiCAExpiring", severity="warning", issuer="near"}', value: 1}
          - {labels: '{alertname="FleetpkiCAExpiring", severity="warning", issuer="close"}', value: 1}
          - {labels: '{alertname="FleetpkiCAAboutToExpire", severity="critical", issuer="close"}', value: 1}
          - {labels: '{alertname="FleetpkiCRLExpiring", severity="warning", issuer="near"}', value: 1}
          - {labels: '{alertname="FleetpkiCRLExpiring", severity="warning", issuer="close"}', value: 1}
          - {labels: '{alertname="FleetpkiCRLAboutToExpire", severity="critical", issuer="close"}', value: 1}

  - name: a short CRL alerts only once it is late
    interval: 1m
    input_series:
      - {series: 'fleetpki_crl_expiry_timestamp_seconds{instance="a", issuer="kept"}', values: 3600x14 4500x14 5400x30}
      - {series: 'fleetpki_crl_ttl_seconds{instance="a", issuer="kept"}', values: 3600x60}
      - {series: 'fleetpki_crl_expiry_timestamp_seconds{instance="a", issuer="late"}', values: 3600x60}
      - {series: 'fleetpki_crl_ttl_seconds{instance="a", issuer="late"}', values: 3600x60}
      - {series: 'fleetpki_replica_findings{instance="f", code="crl-expiry", level="fault"}', values: _x30 1x30}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 29m
        exp_samples: []
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 46m
        exp_samples:
          - {labels: '{alertname="FleetpkiCRLExpiring", severity="warning", issuer="late"}', value: 1}
          - {labels: '{alertname="FleetpkiCRLAboutToExpire", severity="critical", issuer="late"}', value: 1}
          - {labels: '{alertname="FleetpkiFrontendCRLExpiring", severity="critical", instance="f", code="crl-expiry", level="fault"}', value: 1}

  - name: a frontend needs only one authority, and one that is gone alerts once
    interval: 1m
    input_series:
      - {series: 'fleetpki_frontend_connected{instance="a", frontend="sound"}', values: 0x60}
      - {series: 'fleetpki_frontend_lag_changes{instance="a", frontend="sound"}', values: 9x60}
      - {series: 'fleetpki_frontend_in_step{instance="a", frontend="sound"}', values: 0x60}
      - {series: 'fleetpki_frontend_connected{instance="b", frontend="sound"}', values: 1x60}
      - {series: 'fleetpki_frontend_lag_changes{instance="b", frontend="sound"}', values: 0x60}
      - {series: 'fleetpki_frontend_in_step{instance="b", frontend="sound"}', values: 1x60}
      - {series: 'fleetpki_frontend_connected{instance="a", frontend="gone"}', values: 0x60}
      - {series: 'fleetpki_frontend_lag_changes{instance="a", frontend="gone"}', values: 9x60}
      - {series: 'fleetpki_frontend_in_step{instance="a", frontend="gone"}', values: 0x60}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FleetpkiFrontendDisconnected", severity="critical", frontend="gone"}', value: 1}

  - name: a frontend that is connected but stuck
    interval: 1m
    input_series:
      - {series: 'fleetpki_frontend_connected{instance="a", frontend="stuck"}', values: 1x60}
      - {series: 'fleetpki_frontend_lag_changes{instance="a", frontend="stuck"}', values: 3x60}
      - {series: 'fleetpki_frontend_in_step{instance="a", frontend="stuck"}', values: 0x60}
      - {series: 'fleetpki_frontend_problems{instance="a", frontend="stuck"}', values: 1x60}
      - {series: 'fleetpki_frontend_expiry_timestamp_seconds{instance="a", frontend="stuck"}', values: 2505600x60}
      - {series: 'fleetpki_frontend_problems{instance="a", frontend="sound"}', values: 0x60}
      - {series: 'fleetpki_frontend_expiry_timestamp_seconds{instance="a", frontend="sound"}', values: 2678400x60}
    promql_expr_test:
      - expr: count without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FleetpkiFrontendLagging", severity="warning", frontend="stuck"}', value: 1}
          - {labels: '{alertname="FleetpkiFrontendOutOfStep", severity="warning", frontend="stuck"}', value: 1}
          - {labels: '{alertname="FleetpkiFrontendProblems", severity="warning", frontend="stuck"}', value: 1}
          - {labels: '{alertname="FleetpkiFrontendCertificateExpiring", severity="warning", frontend="stuck"}', value: 1}
