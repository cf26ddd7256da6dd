dstrain_test(base SOURCES base_test.cpp cgroups_test.cpp USES dstrain_base)
