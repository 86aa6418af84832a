groups:
  - name: apwa
    rules:
      - alert: ApwaNoLeader
        # Only the leader reports this series.
        expr: absent(apwa_subtasks_remaining)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No apwa operator replica is the leader, or Prometheus cannot scrape it.
          description: Jobs cannot start or commit responses. Check the pods of the Deployment apwa.
      - alert: ApwaReconcileErrors
        expr: sum by (kind) (rate(apwa_reconcile_duration_seconds_count{result="error"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Reconciles of {{ $labels.kind }} keep failing.
          description: Search the operator's log for "reconcile failed".
      - alert: ApwaObjectsStalled
        # A stalled job is briefly Reconciling each time that its pods restart.
        expr: sum by (kind, state) (max_over_time(apwa_objects{state=~"Stalled|Failed"}[3m])) > 0
        for: 18m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} {{ $labels.kind }} {{ $labels.state }}."
          description: "For the reasons: kubectl get {{ $labels.kind }} -A -o wide"
      - alert: ApwaModelRetries
        expr: >-
          sum by (namespace) (rate(apwa_model_retries_total[10m]))
          > 0.2 * sum by (namespace) (rate(apwa_model_calls_total{source!="served"}[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than 20% of model requests in namespace {{ $labels.namespace }} are retried.
          description: An endpoint is failing or overloaded. Check it, and the Model's limits.
      - alert: ApwaStoreFilling
        expr: >-
          kubelet_volume_stats_available_bytes{persistentvolumeclaim="apwa-store"}
          < 0.15 * kubelet_volume_stats_capacity_bytes{persistentvolumeclaim="apwa-store"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Less than 15% of apwa's store is free.
          description: Enlarge the PersistentVolumeClaim apwa-store, or shorten store.retention.
  - name: apwa-spend
    rules:
      - alert: ApwaSpendHigh
        expr: >-
          sum by (namespace) (increase(apwa_model_cost_total[1h]) + increase(apwa_model_unconfirmed_cost_total[1h]))
          > MAX_COST_PER_HOUR
        labels: {severity: warning}
        annotations:
          summary: Namespace {{ $labels.namespace }} spent up to {{ $value | humanize }} in the last hour.
          description: >-
            That exceeds monitoring.maxCostPerHour. For each job's cost: kubectl get agentjobs -n {{ $labels.namespace }}.
            To cap the spend, set spec.budget on its Models.
      - alert: ApwaModelBudgetLow
        expr: >-
          max by (namespace, model, unit) (apwa_model_budget_used)
          / max by (namespace, model, unit) (apwa_model_budget_limit) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: >-
            Model {{ $labels.namespace }}/{{ $labels.model }} has used {{ $value | humanizePercentage }} of
            spec.budget.{{ $labels.unit }}.
          description: When the budget is spent, its jobs stall and its graphs reject queries until the next period.
