# For `promtool test rules`. Each alert stays quiet through something routine, and fires on its fault.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one node that is cut off does not make partitions frozen
    interval: 1m
    input_series:
      - {series: 'asof_frozen_partitions{job="asof",instance="a"}', values: 9x20}
      - {series: 'asof_frozen_partitions{job="asof",instance="b"}', values: 0x9 4x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: AsofPartitionsFrozen}
      - eval_time: 12m
        alertname: AsofPartitionsFrozen
        exp_alerts:
          - exp_labels: {severity: critical, job: asof}
            exp_annotations:
              summary: "4 partitions of asof have no leader, and refuse writes"
              runbook: docs/operations.md#asofpartitionsfrozen

  - name: an election is not a freeze
    interval: 1m
    input_series:
      - {series: 'asof_metadata_frozen{job="asof",instance="a"}', values: 0 1 0 0 1x9}
    alert_rule_test:
      - {eval_time: 1m, alertname: AsofMetadataFrozen}
      - eval_time: 7m
        alertname: AsofMetadataFrozen
        exp_alerts:
          - exp_labels: {severity: critical, job: asof}
            exp_annotations:
              summary: "asof cannot change its topics or nodes"
              runbook: docs/operations.md#asofmetadatafrozen

  - name: one node that answers is enough
    interval: 1m
    input_series:
      - {series: 'up{job="asof",instance="a"}', values: 0x20}
      - {series: 'up{job="asof",instance="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: AsofClusterUnreachable}
      - eval_time: 13m
        alertname: AsofClusterUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, job: asof}
            exp_annotations:
              summary: "Prometheus reaches no node of asof"
              runbook: docs/operations.md#asofclusterunreachable

  - name: a repair under way is not damage
    interval: 1m
    input_series:
      - {series: 'asof_replicas{job="asof",instance="a",state="repairing"}', values: 1x9}
      - {series: 'asof_replicas{job="asof",instance="a",state="damaged"}', values: 0x4 1x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: AsofReplicaDamaged}
      - eval_time: 7m
        alertname: AsofReplicaDamaged
        exp_alerts:
          - exp_labels: {severity: critical, job: asof, instance: a, state: damaged}
            exp_annotations:
              summary: "a has damaged records, and reaches no intact copy"
              runbook: docs/operations.md#asofreplicadamaged

  - name: a small disk is full while much of it is free
    interval: 1m
    input_series:
      - {series: 'asof_disk_free_bytes{job="asof",instance="a"}', values: 900000000x4 200000000x5}
      - {series: 'asof_disk_size_bytes{job="asof",instance="a"}', values: 1000000000x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: AsofDiskFull}
      - eval_time: 7m
        alertname: AsofDiskFull
        exp_alerts:
          - exp_labels: {severity: critical, job: asof, instance: a}
            exp_annotations:
              summary: "The disk of a is all but full"
              runbook: docs/operations.md#asofdiskfull

  - name: a disk that holds steady at 40% is fine, and one that is draining is not
    interval: 1m
    input_series:
      - {series: 'asof_disk_free_bytes{job="asof",instance="a"}', values: 400x60 400-4x40}
      - {series: 'asof_disk_size_bytes{job="asof",instance="a"}', values: 1000x110}
    alert_rule_test:
      - {eval_time: 60m, alertname: AsofDiskFilling}
      - eval_time: 101m
        alertname: AsofDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, instance: a}
            exp_annotations:
              summary: "The disk of a is filling: 24% is free"
              runbook: docs/operations.md#asofdiskfilling

  - name: a restart wakes nobody
    interval: 1m
    input_series:
      - {series: 'asof_peer_down{job="asof",instance="a",peer="2"}', values: 0 1 1 1 0 0 1x9}
    alert_rule_test:
      - {eval_time: 3m, alertname: AsofNodeDown}
      - eval_time: 12m
        alertname: AsofNodeDown
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, peer: "2"}
            exp_annotations:
              summary: "Node 2 of asof is down, or cut off from a peer"
              runbook: docs/operations.md#asofnodedown

  - name: one node that stays unscraped is named, until none is reached
    interval: 1m
    input_series:
      - {series: 'up{job="asof",instance="a"}', values: 1 0 0 0 1 0x30}
      - {series: 'up{job="asof",instance="b"}', values: 1x19 0x15}
      - {series: 'up{job="other",instance="c"}', values: 1x35}
      - {series: 'up{job="other",instance="d"}', values: 0x35}
    alert_rule_test:
      - {eval_time: 3m, alertname: AsofNodeNotScraped}
      - eval_time: 16m
        alertname: AsofNodeNotScraped
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, instance: a}
            exp_annotations:
              summary: "Prometheus cannot scrape a, so its disk and replicas go unwatched"
              runbook: docs/operations.md#asofnodenotscraped
      - {eval_time: 33m, alertname: AsofNodeNotScraped}

  - name: an upgrade is not a crash loop
    interval: 1m
    input_series:
      - {series: 'asof_start_time_seconds{job="asof",instance="a"}', values: 1x4 2x4 3 4 4}
    alert_rule_test:
      - {eval_time: 9m, alertname: AsofNodeRestarting}
      - eval_time: 12m
        alertname: AsofNodeRestarting
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, instance: a}
            exp_annotations:
              summary: "a has started 3 times in half an hour"
              runbook: docs/operations.md#asofnoderestarting

  - name: catching up for ten minutes is routine
    interval: 1m
    input_series:
      - {series: 'asof_under_replicated_partitions{job="asof",instance="a"}', values: 7x10 0 3x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: AsofUnderReplicated}
      - eval_time: 30m
        alertname: AsofUnderReplicated
        exp_alerts:
          - exp_labels: {severity: warning, job: asof}
            exp_annotations:
              summary: "3 partitions of asof have a replica that is down or behind"
              runbook: docs/operations.md#asofunderreplicated

  - name: one mended entry is worth knowing of
    interval: 1m
    input_series:
      - {series: 'asof_repaired_entries_total{job="asof",instance="a"}', values: 0x5 1x5}
    alert_rule_test:
      - {eval_time: 5m, alertname: AsofEntriesRepaired}
      - eval_time: 8m
        alertname: AsofEntriesRepaired
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, instance: a}
            exp_annotations:
              summary: "a has mended damaged entries from its peers"
              runbook: docs/operations.md#asofentriesrepaired

  - name: a failover's few refusals pass
    interval: 1m
    input_series:
      - {series: 'asof_appends_total{job="asof",instance="a",outcome="committed"}', values: 0+90x50}
      - {series: 'asof_appends_total{job="asof",instance="a",outcome="refused"}', values: 0x9 50x9 60+10x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: AsofWritesFailing}
      - eval_time: 40m
        alertname: AsofWritesFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: asof}
            exp_annotations:
              summary: "10% of the writes to asof are refused or unknown"
              runbook: docs/operations.md#asofwritesfailing

  - name: commits turn slow
    interval: 1m
    input_series:
      - {series: 'asof_commit_duration_seconds_bucket{job="asof",instance="a",le="0.016"}', values: 0+100x20 2000x30}
      - {series: 'asof_commit_duration_seconds_bucket{job="asof",instance="a",le="1.024"}', values: 0+100x50}
      - {series: 'asof_commit_duration_seconds_bucket{job="asof",instance="a",le="+Inf"}', values: 0+100x50}
    alert_rule_test:
      - {eval_time: 20m, alertname: AsofCommitsSlow}
      - eval_time: 40m
        alertname: AsofCommitsSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: asof}
            exp_annotations:
              summary: "One commit in a hundred on asof takes over half a second"
              runbook: docs/operations.md#asofcommitsslow

  - name: syncs turn slow
    interval: 1m
    input_series:
      - {series: 'asof_sync_duration_seconds_bucket{job="asof",instance="a",le="0.016"}', values: 0+100x20 2000x30}
      - {series: 'asof_sync_duration_seconds_bucket{job="asof",instance="a",le="0.512"}', values: 0+100x50}
      - {series: 'asof_sync_duration_seconds_bucket{job="asof",instance="a",le="+Inf"}', values: 0+100x50}
    alert_rule_test:
      - {eval_time: 20m, alertname: AsofSyncsSlow}
      - eval_time: 40m
        alertname: AsofSyncsSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, instance: a}
            exp_annotations:
              summary: "One sync in a hundred on a takes over a quarter of a second"
              runbook: docs/operations.md#asofsyncsslow

  - name: a group that is catching up is left alone
    interval: 1m
    input_series:
      - {series: 'asof_group_lag_records{job="asof",instance="a",group="g",topic="t"}', values: 90000-1000x40 50000x40}
    alert_rule_test:
      - {eval_time: 40m, alertname: AsofGroupFallingBehind}
      - eval_time: 70m
        alertname: AsofGroupFallingBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, group: g, topic: t}
            exp_annotations:
              summary: "A group is 50000 records behind in t, and not catching up"
              runbook: docs/operations.md#asofgroupfallingbehind

  - name: a busy relay always owes something
    interval: 1m
    input_series:
      - {series: 'asof_relay_lag_records{job="asof",instance="a",topic="t"}', values: 5 9 4 8 3 9 2 7 4 6 3 8 2 9 4 7 3+10x20}
    alert_rule_test:
      - {eval_time: 16m, alertname: AsofRelayStuck}
      - eval_time: 35m
        alertname: AsofRelayStuck
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, instance: a, topic: t}
            exp_annotations:
              summary: "Records of t are not reaching their audit trail"
              runbook: docs/operations.md#asofrelaystuck

  - name: a certificate warns three weeks ahead, until it is renewed
    interval: 1m
    input_series:
      - series: 'asof_certificate_expiry_time_seconds{job="asof",instance="a",certificate="peers"}'
        values: 1815000x39 31536000x10
    alert_rule_test:
      - {eval_time: 20m, alertname: AsofCertificateExpiring}
      - eval_time: 30m
        alertname: AsofCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, job: asof, instance: a, certificate: peers}
            exp_annotations:
              summary: "The peers certificate of a has 21 days left"
              runbook: docs/operations.md#asofcertificateexpiring
      - {eval_time: 42m, alertname: AsofCertificateExpiring}
