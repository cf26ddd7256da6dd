// The table of the general keys. Model families and tasks declare their own.

#include <algorithm>
#include <utility>

#include "config/config.h"
#include "config/key_table.h"

namespace dstrain::config {
namespace {

using namespace rules;

constexpr double kMaxSteps = 2e9;
constexpr double kMaxLossScale = 0x1p100;
constexpr double kMaxRate = 1e38;
constexpr double kMaxFactor = 1e6;
constexpr double kMaxSeconds = 1e8;

Rule any_text() { return {.type = Rule::Type::kText, .or_empty = true}; }
Rule dtype() { return {.type = Rule::Type::kDType}; }
Rule block() { return {.type = Rule::Type::kBlock}; }
Rule anything() { return {.type = Rule::Type::kAny}; }
Rule number() { return {.type = Rule::Type::kReal}; }

Rule or_false(Rule rule) {
  rule.or_false = true;
  return rule;
}

Rule or_word(std::string_view word, Rule rule) {
  rule.choices = split_words(word);
  return rule;
}

Rule per_group(Rule rule) {
  rule.count = Rule::Count::kAlike;
  return rule;
}

// The table keeps a key to a line or two.
// clang-format off

void add_job_keys(KeyTable& t, std::string_view default_model) {
  using enum Rule::Count;
  t.section("model");
  t.experiment("name", text(), default_model, "The model, which also selects the recipe. dstrain models lists them");
  t.experiment("task", text(), "", "What the model is trained to do. dstrain models lists the tasks of each, the default first");
  t.experiment("pretrained", or_false(text()), "false", "A folder or a cached hub name, of a model or an adapter; false for random weights");
  t.experiment("freeze", list(kAny, text()), "[]", "Prefixes of the Hugging Face names of parameters that do not train");
  t.honoured("dtype", dtype(), "", "States the precision of the weights; it must agree with the config's");

  t.section("model.lora");
  t.experiment("r", whole(0, Lora::kMaxRank), "0", "The adapters' rank. The section turns LoRA on, and this is then 8 unless it is given; 0 turns it off");
  t.experiment("alpha", positive(1e6), "8", "An adapter's term is multiplied by alpha / r").also_called("lora_alpha");
  t.experiment("dropout", fraction(), "0", "Dropout probability on an adapter's input").also_called("lora_dropout");
  t.experiment("use_rslora", flag(), "false", "Multiply by alpha / sqrt(r) instead");
  t.experiment("target_modules", list(kSome, text()), R"(["all-linear"])", "The projections to adapt, by how their names end. all-linear is every projection of a layer");
  t.experiment("modules_to_save", list(kAny, text()), "[]", "Modules that train whole, and are saved with the adapter");

  t.section("data");
  t.experiment("train", list(kSome, text()), "", "Training files, folders or patterns, or synthetic");
  t.honoured("eval", or_false(list(kSome, text())), "false", "Evaluation data; false for none");
  t.experiment("eval_fraction", fraction(), "0", "The share of data.train that is held out for evaluation, in place of data.eval").also_called("validation_split");
  t.experiment("tokenizer", text(), "", "A folder or a cached hub name with the vocabulary; else the weights'");
  t.experiment("max_examples", whole(1), "", "Cap on the training examples, and on the evaluation examples");
  t.honoured("cache_dir", text(), "", "Where tokenised data and decoded images are kept; else dstrain/data under XDG_CACHE_HOME or ~/.cache");
  t.honoured("require_cache", flag(), "false", "Fail instead of building the cache when it is missing or stale");
  t.honoured("dtype", dtype(), "", "States the precision of the inputs; it must agree with the config's");

  t.section("train");
  t.honoured("epochs", positive(1e6), "1", "Passes over the training data; may be fractional. An epoch is samples / train_batch_size steps, rounded up").also_called("num_train_epochs");
  t.honoured("max_steps", whole(1, kMaxSteps), "", "Steps in the run; it outranks epochs").also_called("steps");
  t.experiment("seed", whole(0), "42", "Seeds the initial weights, the sample order and dropout");
  t.honoured("eval_every", whole(0), "0", "Steps between evaluations; 0 for the end only");
  t.honoured("best_metric", text(), "", "The score by which best/ is chosen; else f1, accuracy or loss, as suits the task").also_called("metric_for_best_model");
  t.honoured("patience", whole(0, kMaxSteps), "0", "Evaluations without a new best that end the run; 0 for never").also_called("early_stopping_patience");
  t.honoured("eval_batch_size", whole(1, 1e6), "32", "Samples in one evaluation pass of one rank");
  t.honoured("device", one_of("auto cuda gpu cpu"), "auto", "Where to train");
  t.honoured("deterministic", flag(), "false", "Make a GPU run repeatable bit for bit");
  t.honoured("output_dir", text(), "", "Where the run writes; else a folder under runs, named after the experiment");
  t.honoured("resume", one_of("auto overwrite"), "auto", "auto continues the run in output_dir; overwrite replaces it once the new one has trained");
  t.honoured("timeout_s", positive(kMaxSeconds), "1800", "Seconds that a collective may wait");
  t.honoured("save_every", whole(0, kMaxSteps), "", "Steps between checkpoints; 0 turns checkpoints off");
  t.honoured("save_every_s", real(0, kMaxSeconds), "",
             "Seconds between checkpoints; 0, the default beside save_every, for none by time. Else 100 times what a save costs, from 120 to 1800");
  t.honoured("keep_last", whole(0, kMaxSteps), "2", "How many of the newest checkpoints are kept; 0 for all");
  t.honoured("keep_every", whole(0, kMaxSteps), "0", "A checkpoint is written at each multiple of this step, and kept");
  t.experiment("init_from", text(), "", "A checkpoint whose weights and optimizer state start this run, or an adapter");
  t.honoured("stop_after_step", whole(0, kMaxSteps), "0", "Save and exit 0 after this step; 0 for never");
  t.honoured("time_limit_s", real(0, kMaxSeconds), "0", "Save and exit 75 after this long; 0 for no limit");
  t.honoured("resolved_for_ranks", whole(1, 1e6), "",
             "Written into config.resolved.json. On another number of ranks, the batch is split afresh");

  t.section("train.diloco");
  t.honoured("workers", whole(0, 1e6), "", "Groups of consecutive ranks that train apart; else one for each host. The section turns DiLoCo on, and 0 turns it off");
  t.experiment("inner_steps", whole(1, kMaxSteps), "", "Steps between two exchanges of a weight; 80 unless it is given");
  t.experiment("outer_lr", positive(100), "0.8", "The outer step's rate");
  t.experiment("outer_momentum", fraction(), "0.8", "The outer step's Nesterov momentum");
  t.experiment("fragments", whole(1, 1e6), "", "Parts of the model that are exchanged in turn; else 4, or inner_steps if that is less");
  t.experiment("bits", whole(2, 32), "4", "The size of a change that is sent: 2, 4, 8, 16 or 32");
  t.experiment("delay", whole(0, 1000), "", "Steps for which a fragment may travel; else 2, or inner_steps - 1 if that is less");

  t.section("matrix");
  t.honoured("axes", block(), "", "For dstrain matrix: dotted keys, each with a list of values");
  t.honoured("include", list(kAny, block()), "", "Rows to add, each an object of dotted keys");
  t.honoured("exclude", list(kAny, block()), "", "Rows that match one of these are left out");
  t.honoured("expect_reject", list(kAny, block()), "", "Rows that match one of these pass only if they are refused");
  t.honoured("steps", whole(1, 1000), "6", "Updates that each row applies; verify reads it too");
  t.honoured("tolerance", real(0), "", "How far rows that should agree may differ; else by precision");
  t.honoured("junit", text(), "matrix.xml", "Where the JUnit XML goes");

  t.section("");
  t.no_effect("$schema", anything(), "Points editors to a schema");
  t.no_effect("extends", text(), "Names a file to read first, relative to this one. It is gone once the layers are merged")
      .as_old_spelling();
}

void add_step_keys(KeyTable& t) {
  t.section("");
  t.experiment("train_batch_size", whole(1, 1e9), "", "Samples in a step, over all ranks").also_called("batch_size");
  t.honoured("train_micro_batch_size_per_gpu", whole(1, 1e6), "", "Samples in one pass of one rank; auto for the most that fit");
  t.honoured("gradient_accumulation_steps", whole(1, 1e6), "1", "Passes of each rank in a step; derived where the other two are given");
  t.experiment("gradient_clipping", real(0, 1e30), "1", "Limit on the global gradient norm; 0 for none").also_called("max_grad_norm");
  t.honoured("steps_per_print", whole(1), "10", "Steps between log lines");
  t.no_effect("prescale_gradients gradient_predivide_factor", anything(),
              "The loss is already divided by the whole batch, so a sum over ranks cannot grow");
  t.no_effect("sparse_gradients disable_allgather allgather_size seq_parallel_communication_data_type", anything(),
              "Tunes DeepSpeed's collectives");
  t.no_effect("use_data_before_expert_parallelism", flag(), "Consecutive ranks always share a set of experts");
  t.no_effect("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", flag(),
              "Lifts a check that dstrain does not need");
  t.no_effect("graph_harvesting compile timers log_level vocabulary_size disable_python_gc", anything(), "Tunes DeepSpeed's engine");
  t.honoured("deterministic_mode", flag(), "false", "DeepSpeed's name for train.deterministic").as_old_spelling();
  t.unsupported("gradient_allreduce_op", one_of("mean sum"), "mean", "gradients summed instead of averaged");
  t.unsupported("managed_gradient_accumulation", flag(), "true", "steps taken by the calling program");
  t.unsupported("dataloader_drop_last", flag(), "false", "dropping an epoch's last batch");
}

void add_precision_keys(KeyTable& t) {
  t.section("fp16");
  t.experiment("enabled", flag(), "false", "Train in fp16, with fp32 master weights");
  t.experiment("loss_scale", real(0, kMaxLossScale), "0", "A fixed loss scale; 0 for a dynamic one");
  t.experiment("initial_scale_power", whole(0, 100), "16", "The dynamic scale starts at 2 to this power");
  t.experiment("loss_scale_window", whole(1, kMaxSteps), "1000", "Clean steps before the scale doubles");
  t.experiment("hysteresis", whole(1, 1000), "2", "Overflows before the scale halves");
  t.experiment("consecutive_hysteresis", flag(), "false", "Count only overflows in a row");
  t.experiment("min_loss_scale", real(0, kMaxLossScale), "1", "The floor of the dynamic scale. 0 is taken as 1, with a warning");
  t.no_effect("auto_cast", flag(), "Inputs are always cast");
  t.unsupported("fp16_master_weights_and_grads", flag(), "false", "16-bit master weights");

  t.section("bf16");
  t.experiment("enabled", flag(), "false", "Train in bf16, with fp32 master weights");
  t.no_effect("check_grad_overflow", flag(), "A non-finite step is always skipped");
  t.no_effect("immediate_grad_update", flag(), "Tunes DeepSpeed's accumulation");
  t.unsupported("bf16_master_weights_and_grads", flag(), "false", "16-bit master weights");
  t.unsupported("bf16_optimizer_states", flag(), "false", "16-bit optimizer state");

  t.section("data_types");
  t.experiment("param_dtype", dtype(), "", "States the precision; fp32 asks for ZeRO in full precision");
  t.experiment("grad_accum_dtype", dtype(), "fp32", "The dtype in which gradients add up");
  t.no_effect("buffer_dtype", dtype(), "BatchNorm statistics are always fp32");
  t.unsupported("keep_in_fp32_modules", list(Rule::Count::kAny, text()), "[]", "computing chosen modules in fp32");

  t.section("");
  t.experiment("communication_data_type", dtype(), "", "The dtype in which gradients travel; else that of the weights");
  t.no_effect("bfloat16", block(), "The old name of bf16, which is read only where bf16 is absent").as_old_spelling();
  t.no_effect("fp32_allreduce", flag(), "When true, the old spelling of an fp32 communication_data_type")
      .as_old_spelling();

  t.section("amp");
  t.honoured("enabled", flag(), "false", "Apex's mixed precision, which is taken as fp16.enabled").as_old_spelling();
  t.honoured("opt_level", one_of("O0 O1 O2"), "O1", "O0 is fp32; the others are fp16").but_not("O3").as_old_spelling();
  t.honoured("loss_scale", or_word("dynamic", positive(kMaxLossScale)), "dynamic", "Taken as fp16.loss_scale").as_old_spelling();
  t.no_effect("master_weights keep_batchnorm_fp32", anything(), "Master weights and BatchNorm statistics are always fp32");
  t.no_effect("patch_torch_functions cast_model_outputs num_losses verbosity", anything(), "Tunes Apex");

  t.section("torch_autocast");
  t.honoured("enabled", flag(), "false", "PyTorch's mixed precision, which is taken as fp16.enabled or bf16.enabled").as_old_spelling();
  t.honoured("dtype", dtype(), "", "Which of them; else bf16 where the file offers it, else fp16").as_old_spelling();
  t.no_effect("lower_precision_safe_modules", anything(), "Sums and statistics are always fp32");
}

void add_optimizer_keys(KeyTable& t) {
  const std::string compressed = " OneBitAdam ZeroOneAdam OneBitLamb";
  t.section("optimizer");
  t.experiment("type", one_of("Adam AdamW SGD Lamb Lion Adagrad Muon" + compressed), "AdamW", "The optimizer")
      .but_not("MuAdam MuAdamW MuSGD");
  t.no_effect("legacy_fusion", flag(), "Picks one of DeepSpeed's implementations");

  t.section("optimizer.params");
  t.experiment("lr", real(0, kMaxRate), "1e-3", "The learning rate, which a schedule peaks at; 0.01 for Adagrad").also_called("learning_rate");
  t.experiment("weight_decay", real(0, kMaxFactor), "0", "Weight decay, which leaves out biases and norms");
  t.experiment("betas", list(Rule::Count::kTwo, fraction()), "[0.9, 0.999]",
               "Decay rates of the moments; [0.9, 0.95] for Muon").only_for("Adam AdamW Lamb Lion Muon" + compressed);
  t.experiment("eps", positive(kMaxFactor), "1e-8", "Added to the root of the second moment; 1e-10 for Adagrad and Muon")
      .only_for("Adam AdamW Lamb Adagrad Muon" + compressed);
  t.experiment("bias_correction", flag(), "true", "Correct the moments for starting at 0; false for the compressed optimizers")
      .only_for("Adam AdamW Lamb" + compressed);
  t.experiment("adam_w_mode", flag(), "true", "The type Adam is AdamW, as in DeepSpeed, unless this is false. Under Muon it is the Adam of what is not a matrix")
      .only_for("Adam AdamW Muon");
  t.honoured("torch_adam", flag(), "false", "PyTorch's default decay of 0.01 for decoupled Adam; under Muon it changes nothing")
      .only_for("Adam AdamW Muon");
  t.experiment("momentum", fraction(), "0", "Momentum; 0.95 for Muon").only_for("SGD Muon");
  t.experiment("dampening", real(0, 1), "0", "Share of the gradient left out of the momentum").only_for("SGD");
  t.experiment("nesterov", flag(), "false", "Nesterov momentum").only_for("SGD");
  t.experiment("max_coeff", positive(kMaxFactor), "10", "The largest trust ratio").only_for("Lamb OneBitLamb");
  t.experiment("min_coeff", real(0, kMaxFactor), "0.01", "The smallest trust ratio").only_for("Lamb OneBitLamb");
  t.experiment("eps_inside_sqrt", flag(), "false", "Add eps before taking the root. Only Lamb reads it")
      .only_for("Lamb" + compressed);
  t.experiment("muon_lr", real(0, kMaxRate), "", "The rate of the matrices; else lr, else 0.02").only_for("Muon");
  t.experiment("adam_lr", real(0, kMaxRate), "", "The rate of the other parameters; else lr, else 3e-4").only_for("Muon");
  t.no_effect("ns_method", one_of("gram standard"), "Both compute the same iteration").only_for("Muon");
  t.experiment("freeze_step", whole(1, kMaxSteps), "100000", "Updates before the variance freezes and compression starts")
      .only_for("OneBitAdam OneBitLamb");
  t.experiment("var_freeze_step", whole(1, kMaxSteps), "100000", "Updates before the variance freezes and local steps start")
      .only_for("ZeroOneAdam");
  t.experiment("var_update_scaler", whole(1, kMaxSteps), "16", "Updates of the variance before their interval doubles")
      .only_for("ZeroOneAdam");
  t.experiment("local_step_scaler", whole(1, kMaxSteps), "32678", "Updates before the interval between exchanges doubles")
      .only_for("ZeroOneAdam");
  t.experiment("local_step_clipper", whole(1, kMaxSteps), "16", "The longest interval between exchanges")
      .only_for("ZeroOneAdam");
  t.experiment("coeff_beta", fraction(), "0.9", "Decay rate of the trust ratio's average").only_for("OneBitLamb");
  t.experiment("factor_max", real(1, kMaxFactor), "4", "The largest factor on the frozen trust ratio").only_for("OneBitLamb");
  t.experiment("factor_min", positive(1), "0.5", "The smallest such factor").only_for("OneBitLamb");
  t.experiment("factor_threshold", real(0, 1), "0.1", "The share by which that factor may change in an update")
      .only_for("OneBitLamb");
  t.no_effect("comm_backend_name", one_of("nccl mpi hccl compressed"), "The transport follows the device").only_for(compressed);
  t.no_effect("cuda_aware", flag(), "The transport follows the device").only_for(compressed);
  t.no_effect("set_grad_none foreach fused", flag(), "Picks one of PyTorch's implementations");
  t.no_effect("fp32_optimizer_states", flag(), "Moments are always fp32, as the master weights are");
  t.unsupported("per_head_muon", flag(), "false", "orthogonalising each attention head by itself").only_for("Muon");
  t.unsupported("amsgrad", flag(), "false", "AMSGrad");
  t.unsupported("maximize", flag(), "false", "gradient ascent");
  t.unsupported("max_grad_norm", real(0), "0", "clipping inside the optimizer (gradient_clipping does the job)");
  t.unsupported("lr_decay", real(0), "0", "decay inside Adagrad (a scheduler does the job)").only_for("Adagrad");
  t.unsupported("initial_accumulator_value", real(0), "0", "starting Adagrad's sum above 0").only_for("Adagrad");
}

void add_scheduler_keys(KeyTable& t) {
  constexpr std::string_view kLinear = "WarmupLR WarmupDecayLR";
  constexpr std::string_view kWarmups = "WarmupLR WarmupDecayLR WarmupCosineLR";
  t.section("scheduler");
  t.experiment("type", one_of("Constant WarmupLR WarmupDecayLR WarmupCosineLR OneCycle LRRangeTest"), "Constant",
               "The learning-rate schedule");

  t.section("scheduler.params");
  t.experiment("warmup_min_lr", per_group(real(0, kMaxRate)), "0", "The rate at the start, and after decay").only_for(kLinear);
  t.experiment("warmup_max_lr", per_group(real(0, kMaxRate)), "", "The rate after warm-up; else the optimizer's").only_for(kLinear);
  t.experiment("warmup_num_steps", whole(0, kMaxSteps), "1000", "Updates of warm-up; auto is 10% of the run, rounded up, or 0 for a run under 10 steps")
      .only_for(kWarmups).also_called("warmup_steps");
  t.experiment("warmup_type", one_of("log linear"), "log", "The shape of the warm-up").only_for(kWarmups);
  t.experiment("total_num_steps", whole(1, kMaxSteps), "", "The update at which decay ends; else the run's last")
      .only_for("WarmupDecayLR WarmupCosineLR");
  t.experiment("warmup_min_ratio", real(0, 1), "0", "Where warm-up starts, as a share of the optimizer's rate")
      .only_for("WarmupCosineLR");
  t.experiment("cos_min_ratio", real(0, 1), "1e-4", "Where the cosine ends, as a share of the optimizer's rate")
      .only_for("WarmupCosineLR");

  const auto cycle = [&](std::string_view name, const Rule& rule, std::string_view fallback, std::string_view help) {
    t.experiment(name, rule, fallback, help).only_for("OneCycle");
  };
  cycle("cycle_min_lr", per_group(real(0, kMaxRate)), "", "The rate at both ends of the cycle; else a tenth of the peak");
  cycle("cycle_max_lr", per_group(real(0, kMaxRate)), "", "The rate at the peak; else the optimizer's");
  cycle("cycle_first_step_size", whole(1, kMaxSteps), "2000", "Updates on the way up");
  cycle("cycle_second_step_size", whole(0, kMaxSteps), "", "Updates on the way down; else as many as up");
  cycle("cycle_first_stair_count", whole(0, kMaxSteps), "0", "Stairs on the way up; 0 for a slope");
  cycle("cycle_second_stair_count", whole(0, kMaxSteps), "", "Stairs on the way down; else as many as up");
  cycle("decay_step_size", whole(0, kMaxSteps), "0", "Updates in one interval of decay after the cycle; 0 for no decay");
  cycle("decay_lr_rate", real(0, kMaxFactor), "0", "What each interval adds to the rate's divisor");
  cycle("cycle_momentum", flag(), "true", "Move the first beta against the rate. Not for SGD, Adagrad and Muon");
  cycle("cycle_min_mom", per_group(fraction()), "0.8", "The first beta at the peak");
  cycle("cycle_max_mom", per_group(fraction()), "0.9", "The first beta at both ends of the cycle");
  cycle("decay_mom_rate", real(0, kMaxFactor), "0", "The share of it that each interval adds, up to a beta of 0.999");

  t.experiment("lr_range_test_min_lr", per_group(real(0, kMaxRate)), "1e-3", "The first rate").only_for("LRRangeTest");
  t.experiment("lr_range_test_step_size", whole(1, kMaxSteps), "2000", "Updates in one interval").only_for("LRRangeTest");
  t.experiment("lr_range_test_step_rate", real(0, kMaxFactor), "1", "The multiple of the first rate that each interval adds")
      .only_for("LRRangeTest");
  t.experiment("lr_range_test_staircase", flag(), "false", "Rise only at the end of each interval").only_for("LRRangeTest");
  t.unsupported("last_batch_iteration", whole(-1), "-1", "starting a schedule part-way");
}

void add_zero_keys(KeyTable& t) {
  t.section("zero_optimization");
  t.honoured("stage", whole(0, 3), "0", "1 shards the optimizer's state; 2 the gradients too; 3 the weights too");
  t.honoured("mics_shard_size", whole(-1e6, 1e6), "0",
             "Shard within runs of this many ranks, usually a host's, and replicate across them. 0 or less shards over all");
  t.honoured("sub_group_size", whole(0), "1e9", "Under offload, a limit on the elements that move at once. 0 is taken as the default");
  t.honoured("cpu_offload", flag(), "false", "When true, the old spelling of an offload_optimizer.device of cpu")
      .as_old_spelling();
  t.honoured("cpu_offload_param cpu_offload_params", flag(), "false",
             "When true, the old spelling of an offload_param.device of cpu").as_old_spelling();
  t.no_effect("overlap_comm", flag(), "Reductions always overlap backward");
  t.no_effect("reduce_bucket_size allgather_bucket_size", real(0), "A bucket is always one block");
  t.no_effect("contiguous_gradients reduce_scatter allgather_partitions use_multi_rank_bucket_allreduce "
              "round_robin_gradients ignore_unused_parameters memory_efficient_linear override_module_apply "
              "legacy_stage1 log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory "
              "parameter_alignment retain_gpu_grad_partition_until_step",
              flag(), "Tunes DeepSpeed's ZeRO");
  t.no_effect("compute_grad_norm", flag(), "The norm is always computed, since it shows an overflow");
  t.no_effect("reflow", block(), "Schedules DeepSpeed's offloaded optimizer");
  t.no_effect("load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint", flag(),
              "Tunes DeepSpeed's checkpoints");
  for (const char* prefix : {"stage3_", ""}) {
    for (const std::string& name : split_words("prefetch_bucket_size param_persistence_threshold max_live_parameters "
                                         "model_persistence_threshold max_reuse_distance "
                                         "module_granularity_threshold")) {
      t.no_effect(prefix + name, real(0), "Stage 3 always gathers whole blocks, one ahead");
    }
    for (const std::string& name : split_words("gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save")) {
      t.no_effect(prefix + name, flag(), "The whole model is always saved");
    }
    for (const std::string& name : split_words("use_all_reduce_for_fetch_params allgather_sequential")) {
      t.no_effect(prefix + name, flag(), "Tunes DeepSpeed's stage 3");
    }
  }
  t.no_effect("leaf_module mics_hierarchical_params_gather zero_hpz_partition_size", anything(), "Tunes DeepSpeed's stage 3");
  t.no_effect("cpu_offload_use_pin_memory", flag(), "Transfer buffers are always pinned");
  t.unsupported("zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients", flag(),
                "false", "ZeRO++ quantisation");
  t.unsupported("zeropp_loco_param", block(), "", "ZeRO++ quantisation");
  t.unsupported("zenflow", block(), "", "ZenFlow");

  t.section("zero_optimization.offload_optimizer");
  t.honoured("device", one_of("none cpu nvme"), "none", "Where master weights and moments are kept, from stage 1");
  t.honoured("nvme_path", text(), "", "The folder for the optimizer's files; else offload_param's");
  t.no_effect("pin_memory", anything(), "Transfer buffers are always pinned");
  t.no_effect("buffer_count", anything(), "The number of transfer buffers is fixed");
  t.no_effect("pipeline_read pipeline_write", anything(), "Transfers always overlap the update");
  t.no_effect("ratio", real(0, 1), "All of the optimizer is offloaded, or none");
  t.no_effect("fast_init super_offload cpuadam_cores_perc", anything(), "Tunes DeepSpeed's offload");
  t.section("zero_optimization.offload_param");
  t.honoured("device", one_of("none cpu nvme"), "none", "Where the weights are kept, at stage 3");
  t.honoured("nvme_path", text(), "", "The folder for the weights' files; else offload_optimizer's");
  t.no_effect("pin_memory", anything(), "Transfer buffers are always pinned");
  t.no_effect("buffer_count buffer_size max_in_cpu", anything(), "Sizes DeepSpeed's pool of transfer buffers");
  t.section("aio");
  t.no_effect("block_size queue_depth intra_op_parallelism thread_count single_submit overlap_events use_gds",
              anything(), "Tunes DeepSpeed's NVMe transfers");
}

void add_monitor_keys(KeyTable& t) {
  for (const auto& [section, help] : {std::pair("tensorboard", "Write TensorBoard events"),
                                      std::pair("csv_monitor", "Write a CSV file for each tag")}) {
    t.section(section);
    t.honoured("enabled", flag(), "false", help);
    t.honoured("output_path", any_text(), R"("")", "Where job folders go; if empty, under train.output_dir");
    t.honoured("job_name", any_text(), "DeepSpeedJobName", "The name of this job's folder there");
  }
  t.section("wandb");
  t.no_output("enabled", flag(), "false", "Weights & Biases logs");
  t.no_effect("group team project", anything(), "Names a monitor's output");
  t.section("comet");
  t.no_output("enabled", flag(), "false", "Comet logs");
  t.no_effect("samples_log_interval project workspace api_key experiment_name experiment_key online mode",
              anything(), "Sets up a monitor");
  t.section("comms_logger");
  t.honoured("enabled", flag(), "false", "Report the collectives");
  t.honoured("verbose", flag(), "false", "Report them as the run goes, not only at its end");
  t.honoured("prof_all", flag(), "true", "false reports only the kinds in prof_ops");
  t.honoured("prof_ops", list(Rule::Count::kAny, text()), "[]", "Kinds of collective, under DeepSpeed's names");
  t.no_effect("debug", anything(), "Adds Python callers to DeepSpeed's log");
  t.section("flops_profiler");
  t.honoured("enabled", flag(), "false", "Report the FLOPs of a step, and the rate achieved");
  t.honoured("profile_step", whole(0, kMaxSteps), "1", "Steps before the one that is reported");
  t.honoured("detailed", flag(), "true", "Add a table by block");
  t.honoured("output_file", any_text(), "", "A file that the report is added to; else the log");
  t.no_effect("module_depth top_modules recompute_fwd_factor", anything(), "Tunes DeepSpeed's profiler");
  t.section("");
  t.honoured("wall_clock_breakdown", flag(), "false", "Time each phase of a step");
  t.no_output("memory_breakdown", flag(), "false", "a breakdown of memory");
  t.no_output("dump_state", flag(), "false", "DeepSpeed's state");
  t.no_output("autotuning", block(), "", "autotuning results");
}

void add_other_feature_keys(KeyTable& t) {
  t.section("activation_checkpointing");
  t.honoured("enabled", flag(), "false", "Keep only each block's input, and run the block again in backward");
  t.honoured("partition_activations cpu_checkpointing contiguous_memory_optimization "
             "synchronize_checkpoint_boundary", flag(), "false", "When true, the default of enabled is true");
  t.no_effect("number_checkpoints", number(), "Every block is recomputed, or none");
  t.no_output("profile", flag(), "false", "a profile of recomputation");
  t.section("checkpoint");
  t.no_effect("tag_validation load_universal use_node_local_storage parallel_write writer checkpoint_serialization", anything(),
              "Tunes DeepSpeed's checkpoints");
  t.section("");
  t.no_output("nebula datastates_ckpt", block(), "", "checkpoints through another engine");
  t.unsupported("sparse_attention", block(), "", "sparse attention");
  t.unsupported("pipeline", block(), "", "pipeline parallelism");
  t.unsupported("tensor_parallel", block(), "", "tensor parallelism");
  t.unsupported("expert_parallel", block(), "",
                "converting a model to expert parallelism (model.moe.ep_size spreads experts)");
  t.unsupported("sequence_parallel_size", whole(1), "1", "sequence parallelism");
  t.unsupported("progressive_layer_drop", block(), "", "dropping layers");
  t.unsupported("curriculum_learning data_efficiency", block(), "", "curriculum learning");
  t.unsupported("compression_training quantize_training weight_quantization eigenvalue", block(), "", "model compression");
  t.unsupported("quantization", block(), "", "quantised matrix products");
  t.unsupported("elasticity", block(), "", "elastic batch sizes");
  t.unsupported("hybrid_engine", block(), "", "the hybrid engine");
}

void add_debug_keys(KeyTable& t) {
  t.section("debug");
  t.honoured("force_collectives", flag(), "false", "Run the collectives even on one rank");
  t.honoured("overlap", flag(), "true", "false waits for each collective as soon as it is issued");
  t.honoured("cuda_graphs", flag(), "true", "false launches each kernel by itself");
  t.honoured("variant", one_of("fastest plain epilogues second_stream algorithms"), "fastest",
             "How a GPU does its 16-bit products: as timing chooses, all plainly, or with one variant forced");
  t.honoured("mimic_gpu", flag(), "false", "Run the CPU as a GPU runs: with rounded shapes, a warm-up, and results read late");
  t.honoured("poison_buffers", flag(), "false", "Fill idle buffers with NaN");
  t.honoured("collective_delay_ms", whole(0, 1e8), "0", "Delay each collective");
  t.honoured("fault_rank", whole(0), "0", "The rank on which faults are injected");
  t.experiment("overflow_steps", list(Rule::Count::kAny, whole(1)), "[]", "Steps whose gradient gets an infinity");
  t.honoured("error_step", whole(0), "0", "The step that throws an error; 0 for none");
  t.honoured("drift_step", whole(0), "0", "The step after which one master weight is changed; 0 for none");
  t.honoured("wrong_gradient", flag(), "false", "Double a gradient wherever it is sharded or sent");
  t.honoured("signal", text(), "", "A signal that the rank sends itself, by name or number");
  t.honoured("signal_point", text(), "", "The named point at which it does");
  t.honoured("signal_step", whole(0), "0", "The first step in which it may");
  t.honoured("log_samples", flag(), "false", "Put each step's sample numbers in metrics.jsonl");
}

// clang-format on

}  // namespace

KeyTable general_keys(std::string_view default_model) {
  KeyTable table;
  add_job_keys(table, default_model);
  for (const auto add : {add_step_keys, add_precision_keys, add_optimizer_keys, add_scheduler_keys,
                         add_zero_keys, add_monitor_keys, add_other_feature_keys, add_debug_keys}) {
    add(table);
  }
  return table;
}

bool is_strict(std::string_view section) {
  return std::ranges::any_of(
      split_words("model data train debug fp16 bf16 zero_optimization optimizer.params "
                  "scheduler.params tensorboard csv_monitor wandb comet comms_logger"),
      [&](const std::string& strict) { return section == strict || section.starts_with(strict + "."); });
}

}  // namespace dstrain::config
