# Alert rules for fleetpki. They expect scrape jobs whose names begin with
# "fleetpki", and one job for all the authorities of a CA.
groups:
  - name: fleetpki
    rules:
      - alert: FleetpkiDown
        expr: up{job=~"fleetpki.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          description: "Check the service and its log."

      - alert: FleetpkiNotReady
        expr: fleetpki_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} runs but is not ready."
          description: "Its log says what it waits for."

      - alert: FleetpkiStoreDown
        expr: fleetpki_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its store."
          description: "Nothing can be signed or revoked there. Check its log and the database."

      - alert: FleetpkiRequestsFailing
        expr: |
          sum without (route, outcome, code) (rate(fleetpki_requests_total{outcome="failed"}[10m]))
          / sum without (route, outcome, code) (rate(fleetpki_requests_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of {{ $labels.api }} requests fail on {{ $labels.instance }}."
          description: "Its log has the cause."

      - alert: FleetpkiSigningSlow
        expr: rate(fleetpki_signing_duration_seconds_sum[10m]) / rate(fleetpki_signing_duration_seconds_count[10m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A signature takes over a second on {{ $labels.instance }}."
          description: "Check the HSM and the machine's load."

      - alert: FleetpkiCommitsSlow
        expr: rate(fleetpki_commit_duration_seconds_sum[10m]) / rate(fleetpki_commit_duration_seconds_count[10m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A commit takes over a second on {{ $labels.instance }}."
          description: "Check the disk or the database."

      - alert: FleetpkiHostsWaiting
        expr: max without (instance) (fleetpki_waiting) > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: "Some {{ $labels.kind }} hosts wait for a decision."
          description: "See `fleetpki list`."

      - alert: FleetpkiWarnings
        expr: fleetpki_warnings > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has warnings."
          description: "See `fleetpki status`."

      - alert: FleetpkiHostsExpiring
        expr: max without (instance) (fleetpki_hosts_expiring) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificates of {{ $value }} hosts end within three weeks."
          description: "`fleetpki doctor` says how to find and renew them."

      - alert: FleetpkiHostsExpired
        expr: max without (instance) (fleetpki_hosts_expired) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The certificates of {{ $value }} hosts have ended."
          description: "They are locked out. Enrol them again, or clean those that are gone."

      - alert: FleetpkiRevocationsUnenforced
        expr: max without (instance) (fleetpki_findings{level="fault", code=~"crl-unsigned|salt-dropfile-stuck|salt-master-down|salt-master-hung"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Revocations are not enforced: {{ $labels.code }} {{ $labels.frontend }}"
          description: "`fleetpki doctor` gives the cause and the fix."

      # A frontend's own findings, the CAs and the hosts have the alerts above and below.
      - alert: FleetpkiFinding
        expr: max without (instance) (fleetpki_findings{code=~"not-in-force|crl-(url|ttl-differs)|host-crl-expiry|authority-.*|upstream-.*|frontend-(clock|version)", level!="warning"} or fleetpki_findings{level="unknown"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "There is a finding: {{ $labels.code }} {{ $labels.frontend }}"
          description: "`fleetpki doctor` gives the cause and the fix."

      - alert: FleetpkiCAExpiring
        expr: min without (instance) (fleetpki_ca_expiry_timestamp_seconds) - time() < 365 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.position }} CA ends within a year."
          description: "Run `fleetpki ca extend`; agents need time to fetch the result."

      - alert: FleetpkiCAAboutToExpire
        expr: min without (instance) (fleetpki_ca_expiry_timestamp_seconds) - time() < 30 * 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.position }} CA ends within 30 days."
          description: "Every certificate under it ends with it. Run `fleetpki ca extend`."

      # A CRL of --crl-ttl is signed again after a quarter of its life, so it is late only at half.
      - alert: FleetpkiCRLExpiring
        expr: >-
          min without (instance) (fleetpki_crl_expiry_timestamp_seconds - time() < 90 * 86400
          unless fleetpki_crl_expiry_timestamp_seconds - time() > fleetpki_crl_ttl_seconds / 2)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.position }} CA's CRL ends within 90 days."
          description: "`fleetpki status` says how to get a new one."

      - alert: FleetpkiCRLAboutToExpire
        expr: >-
          min without (instance) (fleetpki_crl_expiry_timestamp_seconds - time() < 7 * 86400
          unless fleetpki_crl_expiry_timestamp_seconds - time() > fleetpki_crl_ttl_seconds / 3)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.position }} CA's CRL ends within 7 days."
          description: "Agents that hold it stop then. `fleetpki status` says how to get a new one."

      # A frontend can say so while no authority does.
      - alert: FleetpkiFrontendCRLExpiring
        expr: fleetpki_replica_findings{code="crl-expiry"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The CRL at {{ $labels.instance }} is running out."
          description: "Agents and compilers that hold it stop then. Start the authority, or see that this frontend reaches it."

      - alert: FleetpkiFrontendDisconnected
        expr: max without (instance) (fleetpki_frontend_connected) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.frontend }} is connected to no authority."
          description: "Revocations do not reach it. Check its service and its log."

      - alert: FleetpkiFrontendLagging
        expr: min without (instance) (fleetpki_frontend_lag_changes and fleetpki_frontend_connected == 1) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.frontend }} stays behind the authority."
          description: "A revoked host may still be served there. See `fleetpki status`."

      - alert: FleetpkiFrontendOutOfStep
        expr: max without (instance) (fleetpki_frontend_in_step and fleetpki_frontend_connected == 1) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.frontend }} differs from the authority in its chain, CRLs or Salt keys."
          description: "See `fleetpki status` and that frontend's log."

      - alert: FleetpkiFrontendProblems
        expr: max without (instance) (fleetpki_frontend_problems) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.frontend }} reports problems."
          description: "`fleetpki status` gives the cause and fix of each."

      - alert: FleetpkiFrontendCertificateExpiring
        expr: max without (instance) (fleetpki_frontend_expiry_timestamp_seconds) - time() < 30 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.frontend }} ends within 30 days."
          description: "It should have renewed itself. Check its log."

      - alert: FleetpkiLinkDown
        expr: fleetpki_replica_link_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot follow the authority."
          description: "It serves what it has, and takes no new requests. Its log says why."
