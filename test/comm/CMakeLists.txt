dstrain_test(comm SOURCES judge_test.cpp placement_test.cpp USES dstrain_comm)
