"""What weightcast knows about PyTorch. Its private names are used nowhere else."""
