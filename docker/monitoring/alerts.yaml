groups:
  - name: dynsc
    rules:
      # A run that was left that way for a day is no longer news.
      - alert: RunDown
        expr: dynsc_run_state{state=~"failed|dead"} == 1 and on (run) dynsc_run_silent_seconds < 86400
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Run {{ $labels.run }} is {{ $labels.state }}."}

      - alert: RunStalled
        expr: dynsc_run_state{state="stalled"} == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Run {{ $labels.run }} makes no progress."}

      - alert: DashboardDown
        expr: up{job="dashboard"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The dashboard does not answer, so a run could fail unnoticed."}

      - alert: RewardServerDown
        expr: dynsc_trainer_reward_servers{state="down"} > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A reward server does not answer."}

      - alert: RewardServerFull
        expr: dynsc_trainer_reward_servers{state="full"} > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A reward server's queue stays full; add a replica."}

      - alert: WorkerTasksFail
        expr: increase(dynsc_worker_tasks_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Tasks fail on the worker at {{ $labels.instance }}."}

      - alert: ScoresFail
        expr: dynsc_trainer_failed > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "More than 5% of the training videos could not be scored."}

      - alert: UpdatesSkipped
        expr: increase(dynsc_trainer_skipped_updates_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "An update was skipped, as its gradient was not finite."}

      - alert: GainNotValid
        expr: dynsc_trainer_gain_valid == 0
        labels: {severity: warning}
        annotations: {summary: "The latest held-out evaluation broke a guard, so its gain does not count."}

      - alert: GuardFarOff
        expr: abs(dynsc_trainer_drift) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The training videos are over 20% off the base in {{ $labels.guard }}."}
