dstrain_test(tokenizer SOURCES tokenizer_test.cpp USES dstrain_tokenizer)
