route:
  receiver: default
  # One message for a run, however many of its ranks are affected.
  group_by: [alertname, namespace, run]
  group_wait: 10s
  routes:
    # If the error was fatal, TrainstatRankDied follows within this time, and is sent instead.
    - matchers: [alertname=TrainstatOutOfMemory]
      group_wait: 3m

receivers:
  # Alerts show in Alertmanager's own page until you add a destination here, such as:
  #   webhook_configs: [{url: "http://127.0.0.1:5001/"}]
  - name: default

# A cause mutes its symptoms in the same run, so that one fault is one message.
inhibit_rules:
  # A rank that is lost or stuck holds up its peers.
  - source_matchers: ['alertname=~"Trainstat(RankDied|RankSilent|RankHung)"']
    target_matchers:
      - alertname=~"Trainstat(TrainingStalled|LoopIdle|ThroughputDrop|DataStarved|DataWaitStraggler|ComputeStraggler|RunVanished)"
    equal: [namespace, run]

  # After a crash, the launcher kills other ranks, which may then vanish without a word.
  - source_matchers: [alertname=TrainstatRankDied]
    target_matchers: ['alertname=~"Trainstat(RankSilent|RankHung|OutOfMemory)"']
    equal: [namespace, run]

  # Each of these says why the run is slower.
  - source_matchers:
      - alertname=~"Trainstat(TrainingStalled|DataStarved|DataWaitStraggler|ComputeStraggler|PoolMissSpike|AllocatorRetries|GcPausesLong)"
    target_matchers: [alertname=TrainstatThroughputDrop]
    equal: [namespace, run]

  # An allocator that keeps emptying its cache misses, and slows its rank. So does a busy collector.
  - source_matchers: [alertname=TrainstatAllocatorRetries]
    target_matchers: ['alertname=~"Trainstat(PoolMissSpike|PoolHitRatioLow|ComputeStraggler)"']
    equal: [namespace, run, rank]
  - source_matchers: [alertname=TrainstatGcPausesLong]
    target_matchers: [alertname=TrainstatComputeStraggler]
    equal: [namespace, run, rank]

  # A loop skips its updates because of a NaN loss.
  - source_matchers: [alertname=TrainstatLossNotFinite]
    target_matchers: [alertname=TrainstatNoUpdates]
    equal: [namespace, run]

  # A spike that lasts is also a low hit ratio.
  - source_matchers: [alertname=TrainstatPoolMissSpike]
    target_matchers: [alertname=TrainstatPoolHitRatioLow]
    equal: [namespace, run, rank, name]
