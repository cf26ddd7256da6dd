dstrain_test(plan SOURCES limits_test.cpp network_test.cpp USES dstrain_plan)
