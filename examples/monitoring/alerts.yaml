groups:
  - name: fedbus
    rules:
      - alert: FedbusPeerSilent
        expr: fedbus_peer_silence_seconds > 60
        annotations:
          summary: "{{ $labels.peer }} has not answered {{ $labels.party }} for a minute."
      - alert: FedbusBrokerAway
        expr: fedbus_broker_up == 0
        for: 1m
        annotations:
          summary: "{{ $labels.party }} cannot reach its broker."
      - alert: FedbusStagingNearlyFull
        expr: fedbus_staging_used_bytes / fedbus_staging_limit_bytes > 0.8
        for: 5m
        annotations:
          summary: "{{ $labels.party }} has used 80% of staging.limit."
      - alert: FedbusBacklogStuck
        expr: min_over_time(fedbus_backlog_bytes[15m]) > 0 and increase(fedbus_sent_bytes_total[15m]) < 1e6
        for: 15m
        annotations:
          summary: "Values for {{ $labels.peer }} are waiting, and almost nothing is being sent."
      - alert: FedbusManyResends
        expr: increase(fedbus_resends_total[10m]) > 100
        annotations:
          summary: "Messages to {{ $labels.peer }} keep getting lost. Check the broker's policies."
