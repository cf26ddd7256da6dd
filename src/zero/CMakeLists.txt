dstrain_library(zero TORCH SOURCES offload.cpp shard_state.cpp share.cpp unit.cpp units.cpp updater.cpp USES dstrain_fp16 dstrain_optim dstrain_params)
