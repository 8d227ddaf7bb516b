"""The attributes that may differ after an exact restore, as `Class.attribute` patterns, each with its reason."""

IGNORED_ATTRIBUTES = {
    r"object\._rllib_restore_fix_process": "the constructed state that a save compares with",
    r"Trainable\.(_start_time|_logdir|_monitor|_result_logger|_restored|_\w+_since_restore)": "specific to the process",
    r"(Stats|StatsBase|MetricsLogger|EnvRunner)\.(_last_\w+_time|_start_times|_time_\w+|_value_at_last_\w+)": (
        "clock readings for timers and throughputs"
    ),
    r"AsyncVectorEnv\.(parent_pipes|processes|error_queue|observations)|Queue\.unfinished_tasks|Semaphore\._value": (
        "inter-process and inter-thread communication"
    ),
    r"FullStateAlgorithm\.(restore_report|_run_metadata|_save_cache)|Trainable\._last_result": (
        "bookkeeping, and a copy of the last result"
    ),
    r"Algorithm\.(learner_group|(eval_)?env_runner_group|(evaluation_)?workers|_aggregator_actor_manager)": (
        "traversed separately"
    ),
    r"AggregatorActor\._module": "randomly initialized, and never trained or updated",
    r"OfflineSingleAgentEnvRunner\._sample_counter|JsonWriter\.(cur_file|bytes_written)": (
        "a restored run records to new files"
    ),
    r"Algorithm\._allow_unknown_subkeys": "a class-level list that grows with every SAC built in a process",
    r"Space\._np_random": "every episode has copies of the spaces, and nothing samples from those",
    r"object\.__checked_\w+_specs_cache__": "older Ray's record of the methods whose arguments it has validated once",
    r"RLModule\._self_(tracked_trackables|unconditional_\w+)": "Keras's index of all attributes, caches too",
    r"RLModule\.epsilon_schedule": "set from the step count before every use",
    r"GeneralAdvantageEstimation\._numpy_to_tensor_connector|Optimizer\._opt_called": "set on first use",
    r"DistributedDataParallel\.(\w*modules?_buffers|_has_rebuilt_buckets|_lazy_init_ran)": "set on first use",
    r"OfflineData\.(data|batch_iterators|learner_handles)|Learner\.iterator": "Ray Data's running pipelines",
    r"GradScaler\.(_init_\w+|_scale|_growth_tracker)": "a loaded scale stays in `_init_scale` until first use",
    r"_Timer\..*|_PerfStats\..*|Algorithm\._timers|ConnectorPipeline(V2)?\.timers": "timings",
    r"RolloutWorker\._original_kwargs|IOContext\.log_dir|WorkerSet\._logdir": "contain the process's log directory",
    r"ModelV2\.(_last_output|_last_flat_in|_features|_value_out|tower_stats)": "outputs of the last forward pass",
    r"Policy\.(_loaded_batches|td_error|[pv]_loss|_is_ratio|_loaded_single_cpu_batch|_is_training)": (
        "temporaries of the last update, overwritten by the next"
    ),
    r"Policy\.(_cached_extra_action_\w+|_traced_\w+|_re_trace_counter|_\w+_helper)": "built on first use",
    r"Policy\.(_\w+_grads_and_vars|grads|_(target_)?q_func_vars)": "references to objects that are traversed elsewhere",
    r"TfLearner\.(_metrics|_module_optimizers)|SyncVectorEnv\._actions": "temporaries of the last update or step",
    r"Policy\._Policy__policy_id|dict\.__policy_id": "a swapped-in policy keeps the id of the object that it reuses",
    r"CircularBuffer\.(_buffer|_num_valid_batches)": "contains only consumed batches once the learner is idle",
    r"SumSegmentTree\.changed": "the leaves that were set since the last save",
    r"TorchPolicy(V2)?\.model_gpu_towers": "the first is the model, which is copied to the others before every update",
    r"Preprocessor\.(_i|_obs_for_type_matching)": "used only for periodic validation of observations",
}
