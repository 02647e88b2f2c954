# For clusters too large to store every series: keeps only what rules.yml uses.
# The alerts work as before. Dashboard panels that need other metrics stay empty.
global:
  scrape_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: trainstat
    file_sd_configs:
      - files: [../slurm/nodes.yml]
    metric_relabel_configs:
      - action: keep
        source_labels: [__name__]
        regex: "trainstat_(\
          exporter_errors_total|gc_freed_bytes_total|gc_pause_seconds_count|\
          gc_pause_seconds_sum|gc_retained_tensors|pool_allocation_retries_total|\
          pool_hits_total|pool_misses_total|pool_out_of_memory_errors_total|\
          rank_child_ranks|rank_device_phase_seconds|rank_exit_caused_by_peer|rank_exit_info|\
          rank_exit_timestamp_seconds|rank_heartbeat_timestamp_seconds|rank_info|\
          rank_last_progress_timestamp_seconds|rank_memory_bytes|rank_memory_limit_bytes|\
          rank_pending_collectives|rank_phase_seconds_total|rank_pid|\
          rank_start_timestamp_seconds|rank_state|training_active|\
          training_batches_per_second|training_collective_sequence|\
          training_data_wait_seconds_total|training_forward_duration_seconds_count|\
          training_forward_duration_seconds_sum|training_last_step_timestamp_seconds|\
          training_nonfinite_total|training_ranks_per_sample|training_samples_per_second|\
          training_step_duration_seconds_count|training_step_duration_seconds_sum)"
