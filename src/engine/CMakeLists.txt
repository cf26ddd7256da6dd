dstrain_library(engine TORCH
  SOURCES batching.cpp diagnosis.cpp engine.cpp guard.cpp identity.cpp intact.cpp interruption.cpp job.cpp
          job_model.cpp job_plan.cpp launch.cpp loaded_job.cpp observers.cpp phases.cpp recorder.cpp relay.cpp
          replicas.cpp rescore.cpp restore.cpp run_search.cpp saver.cpp scratch.cpp snapshot.cpp trainer.cpp
          weights.cpp workload.cpp
  USES dstrain_checkpoint dstrain_compress dstrain_config dstrain_models dstrain_monitor dstrain_plan dstrain_tasks dstrain_zero)
