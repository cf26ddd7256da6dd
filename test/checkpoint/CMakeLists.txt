dstrain_test(checkpoint SOURCES checkpoint_test.cpp inventory_test.cpp pretrained_test.cpp safetensors_test.cpp USES dstrain_checkpoint)
