dstrain_library(tasks TORCH USES dstrain_data dstrain_models)
set_source_files_properties(registry.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # A test replaces it.
