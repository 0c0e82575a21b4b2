# Each cluster is one job, whose name begins with "asof". Every alert has an entry in
# docs/operations.md, which `runbook` names.
groups:
  - name: asof
    rules:
      - alert: AsofPartitionsFrozen
        # A node that is cut off finds everything frozen, so the best view counts.
        expr: min by (job) (asof_frozen_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} have no leader, and refuse writes"
          runbook: docs/operations.md#asofpartitionsfrozen

      - alert: AsofMetadataFrozen
        expr: min by (job) (asof_metadata_frozen) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} cannot change its topics or nodes"
          runbook: docs/operations.md#asofmetadatafrozen

      - alert: AsofClusterUnreachable
        expr: max by (job) (up{job=~"asof.*"}) == 0 or absent(up{job=~"asof.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus reaches no node of {{ or $labels.job \"any cluster\" }}"
          runbook: docs/operations.md#asofclusterunreachable

      - alert: AsofReplicaDamaged
        expr: asof_replicas{state="damaged"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has damaged records, and reaches no intact copy"
          runbook: docs/operations.md#asofreplicadamaged

      - alert: AsofDiskFull
        # Writes are refused below 192 MiB.
        expr: asof_disk_free_bytes < 256 * 1024 * 1024 or asof_disk_free_bytes / asof_disk_size_bytes < 0.03
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} is all but full"
          runbook: docs/operations.md#asofdiskfull

      - alert: AsofDiskFilling
        expr: |
          asof_disk_free_bytes / asof_disk_size_bytes < 0.15
          or (asof_disk_free_bytes / asof_disk_size_bytes < 0.5 and predict_linear(asof_disk_free_bytes[1h], 6 * 3600) < 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is filling: {{ $value | humanizePercentage }} is free"
          runbook: docs/operations.md#asofdiskfilling

      - alert: AsofNodeDown
        expr: max by (job, peer) (asof_peer_down) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.peer }} of {{ $labels.job }} is down, or cut off from a peer"
          runbook: docs/operations.md#asofnodedown

      - alert: AsofNodeNotScraped
        # If no node is reached, AsofClusterUnreachable says so once.
        expr: up{job=~"asof.*"} == 0 and on (job) max by (job) (up) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}, so its disk and replicas go unwatched"
          runbook: docs/operations.md#asofnodenotscraped

      - alert: AsofNodeRestarting
        expr: changes(asof_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has started {{ $value }} times in half an hour"
          runbook: docs/operations.md#asofnoderestarting

      - alert: AsofCertificateExpiring
        # Automatic renewal usually comes with 30 days left.
        expr: (asof_certificate_expiry_time_seconds - time()) / 86400 < 21
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.certificate }} certificate of {{ $labels.instance }} has {{ printf "%.0f" $value }} days left'
          runbook: docs/operations.md#asofcertificateexpiring

      - alert: AsofUnderReplicated
        expr: max by (job) (asof_under_replicated_partitions) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} have a replica that is down or behind"
          runbook: docs/operations.md#asofunderreplicated

      - alert: AsofEntriesRepaired
        expr: increase(asof_repaired_entries_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has mended damaged entries from its peers"
          runbook: docs/operations.md#asofentriesrepaired

      - alert: AsofWritesFailing
        expr: |
          sum by (job) (rate(asof_appends_total{outcome!="committed"}[5m]))
          / sum by (job) (rate(asof_appends_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the writes to {{ $labels.job }} are refused or unknown"
          runbook: docs/operations.md#asofwritesfailing

      - alert: AsofCommitsSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(asof_commit_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One commit in a hundred on {{ $labels.job }} takes over half a second"
          runbook: docs/operations.md#asofcommitsslow

      - alert: AsofSyncsSlow
        expr: histogram_quantile(0.99, rate(asof_sync_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One sync in a hundred on {{ $labels.instance }} takes over a quarter of a second"
          runbook: docs/operations.md#asofsyncsslow

      - alert: AsofGroupFallingBehind
        # Aggregated first, since the series moves when another node coordinates the group.
        expr: |
          max by (job, group, topic) (asof_group_lag_records) > 10000
          and max by (job, group, topic) (asof_group_lag_records)
            >= max by (job, group, topic) (asof_group_lag_records offset 10m)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A group is {{ $value }} records behind in {{ $labels.topic }}, and not catching up"
          runbook: docs/operations.md#asofgroupfallingbehind

      - alert: AsofRelayStuck
        # Under steady writes something is always owed, but the amount keeps falling back.
        expr: min_over_time(asof_relay_lag_records[10m]) > 0 and resets(asof_relay_lag_records[10m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Records of {{ $labels.topic }} are not reaching their audit trail"
          runbook: docs/operations.md#asofrelaystuck
