dstrain_test(config TORCH
  SOURCES fixture.cpp keys_test.cpp layers_test.cpp memory_test.cpp mesh_test.cpp models_test.cpp parser_test.cpp
          resume_test.cpp run_test.cpp sections_test.cpp settings_test.cpp
  USES dstrain_job)
