# Prometheus alerting rules for tesferry. Adapt the thresholds to your workload.
groups:
  - name: tesferry
    rules:
      - alert: TesferryCallsCrash
        expr: sum by (rpc) (increase(tesferry_calls_total{outcome="internal"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.rpc }} met a defect. Search the log for `call crashed`."

      - alert: TesferryOutputsNotVerified
        expr: sum(increase(tesferry_verifier_verdicts_total{reason="not_verified"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Files on a write mount did not reach their bucket by their deadline.

      - alert: TesferryExportsAreSlow
        expr: >
          histogram_quantile(0.95,
            sum by (le) (rate(tesferry_verifier_time_to_verify_seconds_bucket[30m]))) > 900
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: One file in twenty takes over 15 minutes from its mount to its bucket.

      - alert: TesferryVerifierIsStuck
        expr: >
          sum(tesferry_verifier_pending_receipts) > 0
          unless sum(increase(tesferry_verifier_time_to_verify_seconds_count[30m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Files are waiting, and none has been verified for half an hour.

      - alert: TesferryStoreIsStruggling
        expr: sum by (store) (rate(tesferry_transfer_retries_total[10m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than one request a second to {{ $labels.store }} is being repeated."

      - alert: TesferryStorageRefusesFiles
        expr: >
          sum by (store, reason) (increase(
            tesferry_transfer_errors_total{reason=~"no_space|access_denied|filesystem"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Files on {{ $labels.store }} fail with {{ $labels.reason }}."

      - alert: TesferryCallersAreRefused
        expr: sum(rate(tesferry_calls_total{outcome="unauthenticated"}[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls keep arriving without a valid token.
