"""What transformers, peft and DistributedDataParallel need to know about FP8 layers."""
