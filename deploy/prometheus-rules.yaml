# Alerts about plantwatch itself. Scrape each deployment's workers as one job, under any name.
groups:
  - name: plantwatch
    rules:
      - alert: PlantwatchDown
        # The second term is for one of several deployments. It resolves a day after a deployment is removed.
        expr: |
          absent(plantwatch_agent_ready{agent="scorer"})
          or (
            group by (job) (last_over_time(plantwatch_agent_ready{agent="scorer"}[1d]))
            unless group by (job) (plantwatch_agent_ready{agent="scorer"})
          )
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No scorer is running, so the plant is not monitored."}

      - alert: PlantwatchStalled
        expr: max by (job, agent) (plantwatch_stalled_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Input waits in {{ $value }} partitions, and the {{ $labels.agent }} makes no progress."}

      - alert: PlantwatchNotReady
        # An average, because an agent that restarts in a loop is ready for a moment each time.
        expr: avg_over_time(plantwatch_agent_ready[5m]) < 0.5
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The {{ $labels.agent }} on {{ $labels.instance }} is not ready: /readyz has the cause."}

      - alert: PlantwatchBehind
        expr: max by (job, agent) (plantwatch_lag_messages) > 100000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.agent }} is {{ $value | humanize }} messages behind."}

      - alert: PlantwatchSlow
        expr: histogram_quantile(0.9, sum by (job, le) (rate(plantwatch_latency_seconds_bucket[10m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Readings wait more than 30 seconds for their scores."}

      - alert: PlantwatchNotRecording
        expr: |
          sum by (job) (rate(plantwatch_recorded_readings_total[5m])) == 0
          and sum by (job) (rate(plantwatch_readings_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Readings are scored but do not reach the database."}

      - alert: PlantwatchUnscored
        expr: |
          sum by (job, reason) (rate(plantwatch_readings_total{reason=~"no model|too few values|late|ahead of time"}[15m]))
          / on (job) group_left sum by (job) (rate(plantwatch_readings_total[15m])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of readings are unscored: {{ $labels.reason }}."}

      - alert: PlantwatchDeadLetters
        expr: sum by (job) (increase(plantwatch_dead_letters_total[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Messages are continuously written to the dead-letter topic."}

      - alert: PlantwatchNotForwarding
        expr: sum by (job) (plantwatch_undelivered_alerts) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The receiver has not accepted {{ $value }} alerts, so nobody is paged for them."}

      - alert: PlantwatchAuditsBehind
        expr: max by (job) (plantwatch_audit_backlog_windows) > 0
        for: 2h
        labels: {severity: warning}
        annotations: {summary: "The auditors have not caught up for two hours."}

      - alert: PlantwatchModelOld
        expr: max by (job) (plantwatch_model_age_seconds) > 180 * 86400
        for: 1h
        labels: {severity: info}
        annotations: {summary: "A model in use is over 180 days old: check whether newer versions are held for review."}
